"""Times contenders in interleaved rounds, so that drift in the machine falls on all of them alike."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np
import psutil

Role = Literal["ours", "ggml", "historical", "floor", "peer"]
# From six rounds on, an interval assumes nothing of the shape of the noise.
ROUND_COUNTS = (6, 9, 15, 25)

# OpenMP's workers, which ggml uses, spin for some milliseconds after their last job, and so do ours.
PAUSE_SECONDS = 0.025
_WARM_UP_SECONDS = 0.002  # a core that has slept needs about this long to reach its pace
_LONG_ROUND_SECONDS = 4  # beside this, touching fresh buffers costs too little to throw a round away for


@dataclass(frozen=True)
class Sample:
    ns: int
    result: Any  # what the pass returned


@dataclass(frozen=True)
class Contender:
    """One side of a race, ready to run. `run`, `warm_up` and `turn` take the number of threads."""

    label: str
    run: Callable[[int], Any]  # one pass
    # Untimed, just before each pass. It gets the threads spinning, as they are between two real tokens.
    warm_up: Callable[[int], object] | None = None
    turn: Callable[[int], AbstractContextManager[Any]] = nullcontext  # entered around both
    # From what `run` returned: the pass without the Python around it, if only that is to be charged.
    native_seconds: Callable[[Any], float] | None = None
    # From the same: each matmul's seconds, and its share of a preparation if that is timed apart.
    split: Callable[[Any], tuple[np.ndarray, np.ndarray | None]] | None = None
    output: Callable[[int], np.ndarray] | None = None  # of the matmul at this place: float32 (tokens, rows)
    # The rest is stored with its samples.
    role: Role = "ours"
    kernels: dict[str, str] = field(default_factory=dict)
    bytes_read: int = 0
    repeats: int = 1
    timed_rows: tuple[int, ...] = ()
    gpu_shares: tuple[float, ...] = ()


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
    contenders: Sequence[Contender],
    threads: int,
    budget_seconds: float = 0,
    pause_seconds: float = 0,
    before_round: Callable[[float], None] = lambda share_done: None,
    *,
    counts: Sequence[int] = ROUND_COUNTS,
    limit_seconds: float = math.inf,
    warmed: bool = False,
) -> list[list[Sample]]:
    """Each contender's samples, one a round. The order rotates by one place each round.

    A first round touches every page and sets the number of rounds. It is kept only if it was long and the
    caller has `warmed` the contenders. `before_round` is called once for each round that is kept.
    """
    start = time.perf_counter()
    first = [take_sample(contender, threads, pause_seconds) for contender in contenders]
    seconds = time.perf_counter() - start
    rounds = round_count(seconds, budget_seconds, counts, limit_seconds)
    kept = warmed and seconds > _LONG_ROUND_SECONDS
    samples = [[sample] if kept else [] for sample in first]
    for round_ in range(rounds):
        before_round((round_ + 1) / (rounds + 1))
        for place in range(len(contenders)) if round_ >= kept else ():
            turn = (round_ + place) % len(contenders)
            samples[turn].append(take_sample(contenders[turn], threads, pause_seconds))
    return samples


def take_sample(contender: Contender, threads: int, pause_seconds: float = 0) -> Sample:
    _repeat_for(pause_seconds, lambda: None)  # not a sleep, after which this core would be slow too
    with contender.turn(threads):
        if contender.warm_up:
            _repeat_for(_WARM_UP_SECONDS, partial(contender.warm_up, threads))
        start = time.perf_counter_ns()
        result = contender.run(threads)
        ns = time.perf_counter_ns() - start
    if contender.native_seconds:
        ns = round(contender.native_seconds(result) * 1e9)
    return Sample(max(1, ns), result)


@contextmanager
def workers_apart(threads: int) -> Iterator[None]:
    """Keeps this thread on one CPU and the process's other threads off it. Workers must exist already.

    Linux often wakes a worker on its waker's CPU, above all in a virtual machine, and takes tens of
    milliseconds to move it. Steady decoding never lets workers sleep, but our pauses do, and ggml's spinning
    barrier can then run 70 times slower.

    It is for ggml's turns only: our pool places its own workers, and a peer would inherit the one CPU.
    """
    allowed = os.sched_getaffinity(0)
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
