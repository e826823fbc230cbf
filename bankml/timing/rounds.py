"""Rounds of turns. In a sweep, the rivals take their first slice in turn, then their second, and so on."""

import math
import random
import time
from collections.abc import Iterator, Sequence

from bankml.timing.contender import Contender, Sample, Turn
from bankml.timing.pace import LOOKS, Pace, last_look
from bankml.timing.turns import take_turn, wait_for_idle_workers

_LONG_ROUND_SECONDS = 4  # beside this, touching fresh buffers costs too little to throw a round away for
_WINDOW_SECONDS = 0.25  # the system counts stolen time in ticks, which shorter windows would not resolve
_AWAKE_SECONDS = 0.0005  # workers spin for at least twice this long after a turn
_MUCH_SLOWER = 4  # a rival that takes this many times as long as the fastest joins that many fewer sweeps
_MOST_SWEEPS = 256  # in a round

Samples = list[list[Sample]]  # by contender, then by round


class Referee:
    """What a race asks of its caller. This one only lets it run."""

    def before_round(self, share_done: float) -> float:
        """Returns the seconds that it spent which do not count toward the time limit."""
        return 0

    def before_sweep(self) -> None:
        pass

    def discards_window(self, most_seconds: float) -> bool:
        """Whether the turns since it was last asked were disturbed. It discards only so much in all."""
        return False

    def is_narrow(self, samples: Samples, precision: float) -> bool:
        return False


def interleave(
    contenders: Sequence[Contender],
    threads: int,
    pace: Pace,
    referee: Referee | None = None,
    warmed: bool = False,
) -> Samples:
    """Each contender's samples, one a round. A round has as many sweeps as share the time out evenly.

    A first sweep touches every page and shows how long they take. It is kept only if it was long and the
    caller has `warmed` the contenders.
    """
    referee = referee or Referee()
    track, end = _Track(contenders, threads, referee), time.perf_counter() + pace.seconds
    track.sweep(range(len(contenders)))
    shortest = sum(track.costs)
    goal = last = pace.fewest(shortest)
    has_looks = not pace.rounds and goal in LOOKS
    track.may_discard = max(pace.seconds, goal * shortest) / 2
    is_run = warmed and shortest > _LONG_ROUND_SECONDS
    track.close_window(keep=is_run)
    samples: Samples = [[] for _ in contenders]
    between = 0.0  # what a round takes besides its sweeps
    while (done := len(samples[0])) < goal:
        start = time.perf_counter()
        if has_looks:
            # Fewer and longer rounds, if the time between their sweeps would be most of them.
            last = max(goal, last_look(done, end - start, 2 * (sum(track.costs) + between)))
        excused = referee.before_round((done + 1) / (last + 1))
        end += excused
        between = time.perf_counter() - start - excused
        if not (is_run and done == 0):
            track.run_round((end - time.perf_counter()) / (last - done) - between if has_looks else 0)
        for own, sample in zip(samples, track.take_samples(), strict=True):
            own.append(sample)
        if (
            has_looks
            and done + 1 == goal
            and not (pace.precision and referee.is_narrow(samples, pace.precision))
        ):
            reach = last_look(goal, end - time.perf_counter(), sum(track.costs) + between)
            goal = min((n for n in LOOKS if goal < n <= reach), default=goal)
    return samples


class _Track:
    """The turns that have been taken, until a round's samples are made of them."""

    def __init__(self, contenders: Sequence[Contender], threads: int, referee: Referee) -> None:
        self._contenders, self._threads, self._referee = contenders, threads, referee
        self._rivals = [place for place, contender in enumerate(contenders) if contender.is_rival]
        self._latest: Contender | None = None
        self._awake_until = 0.0
        self._kept = [[list[Turn]() for _ in range(contender.slices)] for contender in contenders]
        self._window: list[tuple[list[Turn], Turn]] = []  # each with where it goes if it was not disturbed
        self._window_start = time.perf_counter()
        self._orders = {is_rival: _balanced_orders(len(contenders)) for is_rival in (False, True)}
        self._wanted = [1] * len(contenders)  # turns at each slice in this round
        self._paces = [math.inf] * len(contenders)  # each one's shortest pass
        self.costs = [0.0] * len(contenders)  # of each one's latest pass, with the waits and warm-ups
        self.may_discard = 0.0  # seconds

    def run_round(self, seconds: float) -> None:
        fastest = min((self._paces[place] for place in self._rivals), default=1)
        gaps = {
            place: _MUCH_SLOWER ** int(math.log(self._paces[place] / fastest, _MUCH_SLOWER))
            for place in self._rivals
        }

        def passes(sweeps: int) -> list[int]:
            return [max(1, sweeps // gaps.get(place, sweeps)) for place in range(len(self._contenders))]

        sweeps = 1
        while sweeps < _MOST_SWEEPS and sum(map(float.__mul__, self.costs, passes(sweeps + 1))) <= seconds:
            sweeps += 1
        self._wanted = passes(sweeps)
        for sweep in range(sweeps):
            self.sweep([place for place, count in enumerate(self._wanted) if _is_due(sweep, sweeps, count)])
        self.close_window()

    def take_samples(self) -> list[Sample]:
        """A slice whose every turn was discarded is taken again. Turns left over serve the next round."""
        while short := {place for place, slices in enumerate(self._kept) if not all(slices)}:
            self.sweep(sorted(short.union(self._rivals) if short.intersection(self._rivals) else short))
            self.close_window()
        samples = []
        for slices, count in zip(self._kept, self._wanted, strict=True):
            samples.append(Sample(tuple(_middle_half(turns[:count]) for turns in slices)))
            for turns in slices:
                del turns[:count]
        return samples

    def sweep(self, places: Sequence[int]) -> None:
        self._referee.before_sweep()
        self._latest = None  # that may have woken other workers
        ns, costs = dict.fromkeys(places, 0), dict.fromkeys(places, 0.0)
        # Those that only bound the rivals go first, so that the rivals stay next to each other.
        for is_rival, orders in self._orders.items():
            group = {place for place in places if self._contenders[place].is_rival == is_rival}
            for slice_ in range(max((self._contenders[place].slices for place in group), default=0)):
                for place in next(orders):
                    if place in group and slice_ < self._contenders[place].slices:
                        start = time.perf_counter()
                        turn = self._take(self._contenders[place])
                        self._window.append((self._kept[place][slice_], turn))
                        ns[place] += turn.ns
                        costs[place] += time.perf_counter() - start
                if self.may_discard and time.perf_counter() - self._window_start > _WINDOW_SECONDS:
                    self.close_window()
        for place in places:
            self.costs[place], self._paces[place] = costs[place], min(self._paces[place], ns[place])

    def _take(self, contender: Contender) -> Turn:
        """Contenders with the same `turn` have the same workers."""
        same_workers = self._latest is not None and self._latest.turn is contender.turn
        if self._threads > 1 and not same_workers:
            wait_for_idle_workers()
        turn = take_turn(contender, self._threads, same_workers and time.perf_counter() < self._awake_until)
        self._latest, self._awake_until = contender, time.perf_counter() + _AWAKE_SECONDS
        return turn

    def close_window(self, keep: bool = True) -> None:
        if not self._referee.discards_window(self.may_discard) and keep:
            for turns, turn in self._window:
                turns.append(turn)
        self._window, self._window_start = [], time.perf_counter()


def _balanced_orders(count: int) -> Iterator[list[int]]:
    """Random orders, each followed by its reverse. A fixed rotation would give each the same forerunner."""
    rng = random.Random()
    while True:
        yield (order := rng.sample(range(count), count))
        yield order[::-1]


def _is_due(sweep: int, sweeps: int, count: int) -> bool:
    """Spreads `count` passes evenly over the sweeps."""
    return (2 * (sweep + 1) * count + sweeps) // (2 * sweeps) > (2 * sweep * count + sweeps) // (2 * sweeps)


def _middle_half(turns: Sequence[Turn]) -> tuple[Turn, ...]:
    """An interruption too short for the system to count still spoils a turn."""
    ordered, cut = sorted(turns, key=lambda turn: turn.ns), (len(turns) + 1) // 4
    return tuple(ordered[cut : len(ordered) - cut])
