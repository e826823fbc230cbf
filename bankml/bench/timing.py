"""Times contenders in interleaved rounds, so that drift in the machine falls on all of them alike."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import psutil

from bankml.bench.statistics import ROUND_COUNTS

# OpenMP's workers, which ggml uses, spin for some milliseconds after their last job, and so do ours.
PAUSE_SECONDS = 0.025
_WARM_UP_SECONDS = 0.002  # a core that has slept needs about this long to reach its pace
_LONG_ROUND_SECONDS = 4  # beside this, touching fresh buffers costs too little to throw a round away for


@dataclass(frozen=True)
class Lap:
    ns: int
    result: Any


@dataclass(frozen=True)
class Runner:
    run: Callable[[], Any]
    warm_up: Callable[[], Any]  # untimed, just before each timed run
    setting: Callable[[], AbstractContextManager[Any]] = nullcontext  # entered around both


def round_count(
    round_seconds: float,
    budget_seconds: float,
    counts: Sequence[int] = ROUND_COUNTS,
    limit_seconds: float = math.inf,
) -> int:
    """The most of `counts` that fit the budget, or else the first. Fewer only to keep within the limit."""
    count = max((count for count in counts if count * round_seconds <= budget_seconds), default=counts[0])
    return max(1, int(min(count, max(limit_seconds, budget_seconds) / round_seconds)))


def interleave(
    runners: Sequence[Runner],
    budget_seconds: float,
    pause_seconds: float,
    before_round: Callable[[float], None] = lambda share_done: None,
    *,
    counts: Sequence[int] = ROUND_COUNTS,
    limit_seconds: float = math.inf,
    warmed: bool = False,
) -> list[list[Lap]]:
    """Each runner's laps, one a round. The order rotates by one place each round.

    A first round touches every page and sets the number of rounds. It is kept only if it was long and the
    caller has `warmed` the runners. `before_round` is called once for each round that is kept.
    """
    start = time.perf_counter()
    first = [_lap(runner, pause_seconds) for runner in runners]
    seconds = time.perf_counter() - start
    rounds = round_count(seconds, budget_seconds, counts, limit_seconds)
    kept = warmed and seconds > _LONG_ROUND_SECONDS
    laps = [[lap] if kept else [] for lap in first]
    for round_ in range(rounds):
        before_round((round_ + 1) / (rounds + 1))
        for place in range(len(runners)) if round_ >= kept else ():
            turn = (round_ + place) % len(runners)
            laps[turn].append(_lap(runners[turn], pause_seconds))
    return laps


@contextmanager
def workers_apart(threads: int) -> Iterator[None]:
    """Keeps this thread on one CPU and the process's other threads off it. Workers must exist already.

    Linux often wakes a worker on its waker's CPU, above all in a virtual machine, and takes tens of
    milliseconds to move it. Steady decoding never lets workers sleep, but our pauses do, and ggml's spinning
    barrier can then run 70 times slower.

    It is for ggml's turns only: our pool places its own workers, and a peer would inherit the one CPU.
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
    with runner.setting():
        _repeat_for(_WARM_UP_SECONDS, runner.warm_up)
        start = time.perf_counter_ns()
        result = runner.run()
        return Lap(max(1, time.perf_counter_ns() - start), result)
