"""Times builds in the same rounds, and again in fresh processes if the change seems small."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bankml.bench.ab.judging import needs_a_second_trial
from bankml.bench.ab.records import Race, Trial
from bankml.bench.peak import peak_contender, peak_of
from bankml.bench.races import entry_of
from bankml.bench.refereeing import Between, run_refereed
from bankml.bench.validity import is_disturbed
from bankml.reference.foreign.build import Build
from bankml.timing import Contender, Pace

_ATTEMPTS = 3  # at a disturbed race, which would make a hundred others invalid


@dataclass
class Track:
    """What a run's races share."""

    threads: int
    floor: Sequence[Contender]
    pace: Pace
    is_invalid: bool = False  # a race stayed disturbed, so taking others again is no use


def trial_of(sides: Sequence[Contender], track: Track, batch: int, between: Between, whole: bool) -> Trial:
    """A lone token is held to the floor, and a batch to the int8 roof too. A `whole` pass is one series."""
    peak = peak_contender(track.threads) if batch > 1 else None
    contenders = [*sides, *track.floor, *([peak] if peak else [])]
    samples, conditions = run_refereed(contenders, track.threads, track.pace, between, warmed=whole)
    ns = {}
    for side, rounds in zip(sides, samples, strict=False):
        by_slice = np.array([[np.mean([t.ns for t in turns]) for turns in each.slices] for each in rounds]).T
        series = by_slice.sum(axis=0, keepdims=True) if whole else by_slice
        ns[side.label] = tuple(map(tuple, np.rint(series).astype(int).tolist()))
    reads = map(entry_of, track.floor, samples[len(sides) :])
    floor = max(reads, key=lambda entry: entry.read_rate)
    return Trial(ns, conditions, floor, peak_of(peak, samples[-1], track.threads) if peak else None)


def confirmed(builds: Sequence[Build], track: Track, run: Callable[[], Race]) -> Race:
    def undisturbed() -> Race:
        for _ in range(1 if track.is_invalid else _ATTEMPTS):
            race = run()
            if not is_disturbed(race.trials[0].conditions, track.threads):
                return race
        track.is_invalid = True
        return race

    race = undisturbed()
    if track.is_invalid or not needs_a_second_trial(race):
        return race
    for build in builds:
        build.close()
    return replace(race, trials=race.trials + undisturbed().trials)
