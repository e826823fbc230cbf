"""Times builds in the same rounds, and again in fresh processes if the change seems small."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bankml.bench.ab.judging import may_hide_a_change, needs_a_second_trial
from bankml.bench.ab.records import Race, Trial
from bankml.bench.peak import peak_contender, peak_of
from bankml.bench.races import entry_of
from bankml.bench.refereeing import Between, run_refereed
from bankml.bench.validity import is_disturbed
from bankml.reference.foreign.build import Build
from bankml.timing import Contender, Pace

_FLOOR_ROUNDS = 8
_ATTEMPTS = 3  # at a disturbed race, which would make a hundred others invalid


@dataclass
class Track:
    """What a run's races share."""

    threads: int
    floor: Sequence[Contender]
    pace: Pace
    closer_seconds: float  # the time limit of a closer look
    is_invalid: bool = False  # a race stayed disturbed, so taking others again is no use


def best_floor(patterns: Sequence[Contender], threads: int) -> list[Contender]:
    """The best two. All of them, in every round, would take longer than the builds do."""
    samples, _ = run_refereed(patterns, threads, Pace(rounds=_FLOOR_ROUNDS), Between())
    times = [np.median([sample.ns for sample in own]) for own in samples]
    return [patterns[place] for place in np.argsort(times)[:2]]


def trial_of(
    sides: Sequence[Contender], track: Track, pace: Pace, batch: int, between: Between, whole: bool
) -> Trial:
    """A lone token is held to the floor, and a batch to the int8 roof too. A `whole` pass is one series."""
    peak = peak_contender(track.threads) if batch > 1 else None
    contenders = [*sides, *track.floor, *([peak] if peak else [])]
    samples, conditions = run_refereed(contenders, track.threads, pace, between, warmed=whole)
    ns = {}
    for side, rounds in zip(sides, samples, strict=False):
        by_slice = np.array([[np.mean([t.ns for t in turns]) for turns in each.slices] for each in rounds]).T
        series = by_slice.sum(axis=0, keepdims=True) if whole else by_slice
        ns[side.label] = tuple(map(tuple, np.rint(series).astype(int).tolist()))
    reads = map(entry_of, track.floor, samples[len(sides) :])
    floor = max(reads, key=lambda entry: entry.read_rate)
    return Trial(ns, conditions, floor, peak_of(peak, samples[-1], track.threads) if peak else None)


def confirmed(builds: Sequence[Build], track: Track, run: Callable[[Pace], Race]) -> Race:
    """Most rows do not change, so the time goes to those that seem to."""

    def undisturbed(pace: Pace) -> Race:
        for _ in range(1 if track.is_invalid else _ATTEMPTS):
            race = run(pace)
            if not is_disturbed(race.trials[0].conditions, track.threads):
                return race
        track.is_invalid = True
        return race

    race, longer = undisturbed(track.pace), replace(track.pace, seconds=track.closer_seconds)
    if not track.is_invalid and longer.seconds > track.pace.seconds and may_hide_a_change(race):
        race = undisturbed(longer)
    if track.is_invalid or not needs_a_second_trial(race):
        return race
    for build in builds:
        build.close()
    return replace(race, trials=race.trials + undisturbed(longer).trials)
