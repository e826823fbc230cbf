"""One timed slice, on cores that the last contender's workers have left."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from bankml.timing.contender import Contender, Turn

# OpenMP's workers, which ggml uses, spin for up to 20 ms after their last job, and ours for 1 ms.
_LONGEST_WAIT_SECONDS = 0.05
_WARM_UP_SECONDS = 0.002  # a core that has slept needs about this long to reach its pace
_TASKS = Path("/proc/self/task")


def take_turn(contender: Contender, threads: int, is_awake: bool = False) -> Turn:
    """`is_awake` says that its workers have only just finished another turn."""
    with contender.turn(threads):
        if contender.warm_up:
            _repeat_for(
                0 if is_awake or threads == 1 else _WARM_UP_SECONDS, partial(contender.warm_up, threads)
            )
        start = time.perf_counter_ns()
        result = contender.run(threads)
        ns = time.perf_counter_ns() - start
    if contender.native_seconds:
        ns = round(contender.native_seconds(result) * 1e9)
    return Turn(max(1, ns), result)


def wait_for_idle_workers() -> None:
    """Until this process's other threads are asleep. It spins: after a sleep, this core would be slow too."""
    end, me = time.perf_counter() + _LONGEST_WAIT_SECONDS, str(threading.get_native_id())
    # Listed twice, as Linux can leave out live threads when another ends during a listing.
    for task in {*_TASKS.iterdir(), *_TASKS.iterdir()}:
        with suppress(FileNotFoundError, ProcessLookupError):
            while task.name != me and _is_running(task) and time.perf_counter() < end:
                pass


def _is_running(task: Path) -> bool:
    return (task / "stat").read_bytes().rpartition(b") ")[2].startswith(b"R")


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
