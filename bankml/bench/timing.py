"""Times contenders in interleaved rounds, so that drift in the machine falls on all of them alike."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from bankml.bench.statistics import ROUND_COUNTS

# OpenMP's workers, which ggml uses, spin for 5 to 15 ms after their last job, and so do ours.
PAUSE_SECONDS = 0.025


@dataclass(frozen=True)
class Lap:
    ns: int
    result: Any


@dataclass(frozen=True)
class Runner:
    run: Callable[[], Any]
    warm_up: Callable[[], Any]  # untimed, just before each timed run


def interleave(
    runners: Sequence[Runner],
    budget_seconds: float,
    pause_seconds: float,
    on_progress: Callable[[float], None] = lambda share: None,
) -> list[list[Lap]]:
    """Each runner's laps, one a round. The order rotates by one place each round.

    A first round, which is not kept, touches every page and sets the number of rounds: the most that fit the
    budget, and never fewer than an interval needs.
    """
    start = time.perf_counter()
    for runner in runners:
        _lap(runner, pause_seconds)
    affordable = budget_seconds / (time.perf_counter() - start)
    rounds = max((count for count in ROUND_COUNTS if count <= affordable), default=ROUND_COUNTS[0])
    laps: list[list[Lap]] = [[] for _ in runners]
    for round_ in range(rounds):
        on_progress((round_ + 1) / (rounds + 1))
        for place in range(len(runners)):
            turn = (round_ + place) % len(runners)
            laps[turn].append(_lap(runners[turn], pause_seconds))
    return laps


def _lap(runner: Runner, pause_seconds: float) -> Lap:
    # Spinning, because a core that has slept comes back at a lower clock.
    resume = time.perf_counter() + pause_seconds
    while time.perf_counter() < resume:
        pass
    runner.warm_up()
    start = time.perf_counter_ns()
    result = runner.run()
    return Lap(max(1, time.perf_counter_ns() - start), result)
