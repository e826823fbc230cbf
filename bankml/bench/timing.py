"""Times contenders in interleaved rounds, so that drift in the machine falls on all of them alike."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import psutil

from bankml.bench.statistics import ROUND_COUNTS

# OpenMP's workers, which ggml uses, spin for some milliseconds after their last job, and so do ours.
PAUSE_SECONDS = 0.025
_WARM_UP_SECONDS = 0.002  # a core that has slept needs about this long to reach its pace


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
    before_round: Callable[[float], None] = lambda share_done: None,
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
        before_round((round_ + 1) / (rounds + 1))
        for place in range(len(runners)):
            turn = (round_ + place) % len(runners)
            laps[turn].append(_lap(runners[turn], pause_seconds))
    return laps


@contextmanager
def workers_apart(threads: int) -> Iterator[None]:
    """Keeps this thread on one CPU and the process's other threads off it. Workers must exist already.

    Linux often wakes a worker on its waker's CPU, above all in a virtual machine, and takes tens of
    milliseconds to move it. Steady decoding never lets workers sleep, but our pauses do, and ggml's spinning
    barrier can then run 70 times slower.
    """
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    if not 1 < threads <= len(allowed):
        yield
        return
    me, mine = threading.get_native_id(), {min(allowed)}
    before: dict[int, set[int]] = {}
    try:
        for thread in psutil.Process().threads():
            with suppress(ProcessLookupError):
                before[thread.id] = mask = os.sched_getaffinity(thread.id)
                os.sched_setaffinity(thread.id, mine if thread.id == me else mask - mine or allowed - mine)
        yield
    finally:
        for thread in psutil.Process().threads():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, before.get(thread.id, allowed))


def _repeat_for(seconds: float, action: Callable[[], Any]) -> None:
    end = time.perf_counter() + seconds
    action()
    while time.perf_counter() < end:
        action()


def _lap(runner: Runner, pause_seconds: float) -> Lap:
    _repeat_for(pause_seconds, lambda: None)  # not a sleep, after which this core would be slow too
    _repeat_for(_WARM_UP_SECONDS, runner.warm_up)
    start = time.perf_counter_ns()
    result = runner.run()
    return Lap(max(1, time.perf_counter_ns() - start), result)
