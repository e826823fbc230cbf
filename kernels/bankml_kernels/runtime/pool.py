"""The threads that run a Program.

Numba's `prange` would cost a launch for each matmul, and its threading layers abort the process on
concurrent entry or after a fork. Here the workers are Python threads that spin in compiled code. Each step's
items are dealt out evenly, and a thread that finishes early takes from the others. A step ends when its
items are done, not when every thread arrives, so a slow, late or missing worker holds nobody up.
"""

import atexit
import ctypes
import os
import threading

import numpy as np

from bankml_kernels.runtime.jit import inline, jit
from bankml_kernels.runtime.memory import aligned_zeros
from bankml_kernels.simd.threads import (
    atomic_add,
    atomic_load,
    call_entry,
    compare_and_swap,
    int64_pointer,
    nanoseconds,
    pause,
    yield_core,
)

MAX_THREADS = 512
# Long enough to bridge the Python between two tokens, short enough not to disturb whatever runs next.
IDLE_SPIN_NANOSECONDS = 1_000_000
SPINS_BEFORE_YIELDING = 200

# Columns of a table of steps.
ENTRY, FRAME, ITEMS, GRAIN, COLUMNS = range(5)
# Columns of a trace: int64 (threads, steps, columns). A thread that took no item leaves its row at zero.
# Times are CLOCK_MONOTONIC's nanoseconds. Of the items taken, the stolen were dealt to another thread.
START, END, TAKEN, STOLEN, TRACE_COLUMNS = range(5)

# The shared board. Words that different threads write are 128 bytes apart, as caches fetch lines in pairs.
_APART = 16
_EPOCH, _TABLE, _STEPS, _THREADS, _TRACE = range(5)  # the epoch is odd while a job is open
_INSIDE, _DONE, _FAILED, _CLAIMED = (_APART * line for line in range(1, 5))

_libc = ctypes.PyDLL(None)


@inline
def _relax(spins: int) -> None:
    if spins < SPINS_BEFORE_YIELDING:
        pause()
    else:
        yield_core()  # with more threads than cores, the one we wait for may need this core


@jit
def _work(board: np.ndarray, me: int | np.int64, finished: np.ndarray) -> None:
    """Items are numbered on through the whole job, so no counter is reset between steps."""
    threads, trace = board[_THREADS], board[_TRACE]
    base = 0
    for step in range(board[_STEPS]):
        row = int64_pointer(board[_TABLE] + 8 * COLUMNS * step)
        items, done, stolen = row[ITEMS], 0, 0
        started = nanoseconds() if trace else 0
        for turn in range(threads):
            owner = (me + turn) % threads
            start, end = base + items * owner // threads, base + items * (owner + 1) // threads
            while True:
                claimed = atomic_load(board, _CLAIMED + _APART * owner)
                first = max(claimed, start)
                if first >= end:
                    break
                # In whole grains, as kernels take tiles side by side.
                last = min(end, first + max(1, (end - first) // (3 * row[GRAIN])) * row[GRAIN])
                if compare_and_swap(board, _CLAIMED + _APART * owner, claimed, last):
                    if call_entry(row[ENTRY], row[FRAME], first - base, last - base):
                        compare_and_swap(board, _FAILED, -1, step)
                    done += last - first
                    stolen += last - first if turn else 0
        if done:
            if trace:
                mark = int64_pointer(trace + 8 * TRACE_COLUMNS * (me * board[_STEPS] + step))
                mark[START], mark[END], mark[TAKEN], mark[STOLEN] = started, nanoseconds(), done, stolen
            atomic_add(board, _DONE, done)
        base += items
        spins = 0
        while atomic_load(board, _DONE) < base:
            _relax(spins)
            spins += 1
        if me == 0:
            finished[step + 1] = nanoseconds()


@jit
def _lead(board: np.ndarray, table: np.ndarray, threads: int, finished: np.ndarray, trace: int) -> int:
    board[_TABLE], board[_STEPS], board[_THREADS] = table.ctypes.data, len(table), threads
    board[_DONE], board[_FAILED], board[_TRACE] = 0, -1, trace
    for thread in range(threads):
        board[_CLAIMED + _APART * thread] = 0
    finished[0] = nanoseconds()
    atomic_add(board, _EPOCH, 1)
    _work(board, np.int64(0), finished)
    atomic_add(board, _EPOCH, 1)
    spins = 0
    while atomic_load(board, _INSIDE):
        _relax(spins)
        spins += 1
    return board[_FAILED]


@jit
def _follow(board: np.ndarray, me: int) -> None:
    """Joins each job as it opens, and returns when none has needed this thread for a while."""
    seen, spins, idle_since = 0, 0, nanoseconds()
    while nanoseconds() - idle_since < IDLE_SPIN_NANOSECONDS:
        epoch = atomic_load(board, _EPOCH)
        if epoch % 2 and epoch != seen:
            seen = epoch
            atomic_add(board, _INSIDE, 1)
            if atomic_load(board, _EPOCH) == epoch and me < board[_THREADS]:
                _work(board, me, board)  # only thread 0 writes times
                spins, idle_since = 0, nanoseconds()
            atomic_add(board, _INSIDE, -1)
        _relax(spins)
        spins += 1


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
        self._board = aligned_zeros(_CLAIMED + _APART * MAX_THREADS, np.int64)
        self._workers: list[tuple[threading.Thread, threading.Event]] = []
        self._closing = False

    def run(self, table: np.ndarray, threads: int, trace: np.ndarray | None = None) -> tuple[np.ndarray, int]:
        """Seconds for each step, and the first step that raised, or -1. Callers take turns."""
        _check(threads)
        finished = np.empty(len(table) + 1, np.int64)
        with self._lock:
            while len(self._workers) < threads - 1:
                self._hire()
            self._wake(threads - 1)
            failed = _lead(self._board, table, threads, finished, 0 if trace is None else trace.ctypes.data)
        return (finished[1:] - finished[:-1]) * 1e-9, failed

    def close(self) -> None:
        """Workers must leave compiled code before the interpreter frees it."""
        self._closing = True
        for thread, wake in self._workers:
            wake.set()
            thread.join(timeout=1)

    def _wake(self, count: int) -> None:
        """Linux tends to wake a thread on its waker's CPU, and takes tens of milliseconds to move it."""
        allowed = os.sched_getaffinity(0) if count else set()
        # A caller that is confined to a few CPUs must not drag the workers onto them.
        others = allowed - {_libc.sched_getcpu()} if len(allowed) > count else None
        for thread, wake in self._workers[:count]:
            if others and thread.native_id and os.sched_getaffinity(thread.native_id) != others:
                os.sched_setaffinity(thread.native_id, others)
            wake.set()

    def _hire(self) -> None:
        me, wake = len(self._workers) + 1, threading.Event()
        if me == 1:
            _follow(self._board, me)  # compiles here, so that the first job has its worker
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
