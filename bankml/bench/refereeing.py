"""Runs a race of any kind until its intervals are narrow enough, and leaves out disturbed turns."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from bankml.bench import machine
from bankml.bench.records import Conditions
from bankml.bench.statistics import median_interval, paired_ratio
from bankml.bench.validity import is_disturbed
from bankml.reference.threadpools import pause_threadpools
from bankml.timing import Contender, Pace, Referee, Sample, interleave
from bankml.timing.pages import Pages

_EXCHANGING = 0.1  # of a round's time. Before the first round, every page moves.


def _nothing(*_: object) -> None:
    pass


@dataclass(frozen=True)
class Between:
    """What happens between a race's timed turns."""

    advance: Callable[[float], None] = _nothing  # hears the share that is done, before each round
    peers: Callable[[], None] | None = None  # take their turns then, outside the time limit
    evict: Callable[[], object] = _nothing  # before each sweep


def run_refereed(
    contenders: Sequence[Contender], threads: int, pace: Pace, between: Between, warmed: bool = False
) -> tuple[list[list[Sample]], Conditions]:
    """Each contender's samples, and what else happened while they were taken."""
    pause_threadpools()
    referee = _Referee(contenders, threads, between)
    return interleave(contenders, threads, pace, referee, warmed), referee.conditions()


class _Referee(Referee):
    def __init__(self, contenders: Sequence[Contender], threads: int, between: Between) -> None:
        self._contenders, self._threads, self._between = contenders, threads, between
        self._with_children = bool(between.peers)
        self._start = self._window_start = machine.usage(self._with_children)
        self._discarded = machine.Usage()
        self._pages = Pages(array for each in contenders if each.is_rival for array in each.streamed)
        self._round_start = -math.inf

    def before_round(self, share_done: float) -> float:
        self._between.advance(share_done)
        self._pages.exchange(_EXCHANGING * (time.perf_counter() - self._round_start))
        start = self._round_start = time.perf_counter()
        if self._between.peers:
            self._between.peers()
        excused = time.perf_counter() - start
        # A peer's turn cannot be taken again, so whatever disturbed it counts against the race.
        self._window_start = machine.usage(self._with_children)
        return excused

    def before_sweep(self) -> None:
        self._between.evict()

    def discards_window(self, most_seconds: float) -> bool:
        now = machine.usage(self._with_children)
        window, self._window_start = now - self._window_start, now
        if self._discarded.seconds + window.seconds > most_seconds or not is_disturbed(window, self._threads):
            return False
        self._discarded += window
        return True

    def is_narrow(self, samples: list[list[Sample]], precision: float) -> bool:
        """For any two rivals. A lone one's own time is held to it."""
        pairs = zip(self._contenders, samples, strict=True)
        times = [[sample.ns for sample in own] for contender, own in pairs if contender.is_rival]
        ratios = [paired_ratio(*two) for two in combinations(times, 2)] or map(median_interval, times)
        return all(ratio.half_width <= precision for ratio in ratios)

    def conditions(self) -> Conditions:
        kept = machine.usage(self._with_children) - self._start - self._discarded
        return replace(
            machine.conditions_of(kept),
            discarded_seconds=self._discarded.seconds,
            exchanged_pages=self._pages.moved,
        )
