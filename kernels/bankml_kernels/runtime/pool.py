"""The threads that run a Program.

Numba's `prange` would cost a launch for each matmul, and its threading layers abort the process on
concurrent entry or after a fork. Here the workers are Python threads that spin in compiled code.
"""

import atexit
import ctypes
import os
import threading

import numpy as np

from bankml_kernels.runtime.jit import jit
from bankml_kernels.runtime.memory import aligned_zeros
from bankml_kernels.runtime.sharing import (
    APART,
    CLAIMED,
    DONE,
    FAILED,
    SLOTS,
    STEPS,
    TABLE,
    THREADS,
    TRACE,
    TRACE_COLUMNS,
    relax,
    work,
)
from bankml_kernels.simd.threads import atomic_add, atomic_load, nanoseconds

MAX_THREADS = 512
# Long enough to bridge the Python between two tokens, short enough not to disturb whatever runs next.
IDLE_SPIN_NANOSECONDS = 1_000_000

# The rest of the board. The epoch is odd while a job is open. Each worker says whether it is spinning.
_EPOCH, _INSIDE, _CALLS, _CALLED, _AWAKE = (CLAIMED + APART * (MAX_THREADS + line) for line in range(5))

_libc = ctypes.PyDLL(None)


@jit
def _lead(board: np.ndarray, table: np.ndarray, threads: int, seconds: np.ndarray, trace: int) -> int:
    """`seconds` has one more place than there are steps."""
    board[TABLE], board[STEPS], board[THREADS] = table.ctypes.data, len(table), threads
    board[DONE], board[FAILED], board[TRACE] = 0, -1, trace
    for thread in range(threads):
        for slot in range(SLOTS):
            board[CLAIMED + APART * thread + slot] = 0
    atomic_add(board, _EPOCH, 1)
    times = seconds.view(np.int64)
    work(board, np.int64(0), times)
    atomic_add(board, _EPOCH, 1)
    for step in range(len(table)):
        seconds[step] = (times[step + 1] - times[step]) * 1e-9
    spins = 0
    while atomic_load(board, _INSIDE):
        relax(spins)
        spins += 1
    return board[FAILED]


@jit
def _are_awake(board: np.ndarray, workers: int) -> bool:
    """If so, they will stay awake for the job that follows."""
    board[_CALLED] = workers
    atomic_add(board, _CALLS, 1)
    awake = 0
    for me in range(1, workers + 1):
        awake += atomic_load(board, _AWAKE + me)
    return awake == workers


@jit
def _follow(board: np.ndarray, me: int) -> None:
    """Joins each job as it opens, and returns when none has needed this thread for a while."""
    seen, calls = 0, -1
    while calls != atomic_load(board, _CALLS) and me <= board[_CALLED]:
        atomic_add(board, _AWAKE + me, 1)
        spins, calls, idle_since = 0, atomic_load(board, _CALLS), nanoseconds()
        while nanoseconds() - idle_since < IDLE_SPIN_NANOSECONDS:
            epoch = atomic_load(board, _EPOCH)
            if epoch % 2 and epoch != seen:
                seen = epoch
                atomic_add(board, _INSIDE, 1)
                if atomic_load(board, _EPOCH) == epoch and me < board[THREADS]:
                    calls = atomic_load(board, _CALLS)
                    work(board, me, board)  # only thread 0 writes times
                    spins, idle_since = 0, nanoseconds()
                atomic_add(board, _INSIDE, -1)
            relax(spins)
            spins += 1
        atomic_add(board, _AWAKE + me, -1)


def _check(threads: int) -> None:
    if not 1 <= threads <= MAX_THREADS:
        raise ValueError(f"threads must be from 1 to {MAX_THREADS}, not {threads}")


def empty_trace(threads: int, steps: int) -> np.ndarray:
    """Written to, unlike `np.zeros`, so that no page fault falls in what it records."""
    _check(threads)
    return np.full((threads, steps, TRACE_COLUMNS), 0, np.int64)


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._board = aligned_zeros(_AWAKE + MAX_THREADS, np.int64)
        self._workers: list[tuple[threading.Thread, threading.Event]] = []
        self._closing, self._woken_from = False, -1

    def run(self, table: np.ndarray, threads: int, trace: np.ndarray | None = None) -> tuple[np.ndarray, int]:
        """Seconds for each step, and the first step that raised, or -1. Callers take turns."""
        _check(threads)
        seconds = np.empty(len(table) + 1)
        with self._lock:
            while len(self._workers) < threads - 1:
                self._hire()
            if threads > 1:
                self._wake(threads - 1)
            failed = _lead(self._board, table, threads, seconds, 0 if trace is None else trace.ctypes.data)
        return seconds[:-1], failed

    def close(self) -> None:
        """Workers must leave compiled code before the interpreter frees it."""
        self._closing = True
        for thread, wake in self._workers:
            wake.set()
            thread.join(timeout=1)

    def _wake(self, count: int) -> None:
        """Linux tends to wake a thread on its waker's CPU, and takes tens of milliseconds to move it."""
        cpu = _libc.sched_getcpu()
        if _are_awake(self._board, count) and cpu == self._woken_from:
            return
        allowed, self._woken_from = os.sched_getaffinity(0), cpu
        # A caller that is confined to a few CPUs must not drag the workers onto them.
        others = allowed - {cpu} if len(allowed) > count else None
        for thread, wake in self._workers[:count]:
            if others and thread.native_id and os.sched_getaffinity(thread.native_id) != others:
                os.sched_setaffinity(thread.native_id, others)
            wake.set()

    def _hire(self) -> None:
        me, wake = len(self._workers) + 1, threading.Event()
        _follow(self._board, MAX_THREADS)  # only compiles, so that the first job has its worker
        thread = threading.Thread(target=self._serve, args=(me, wake), name=f"bankml-{me}", daemon=True)
        thread.start()
        self._workers.append((thread, wake))

    def _serve(self, me: int, wake: threading.Event) -> None:
        while wake.wait() and not self._closing:
            wake.clear()
            _follow(self._board, me)


pool = _Pool()
os.register_at_fork(after_in_child=pool.reset)
atexit.register(pool.close)
