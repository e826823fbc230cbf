"""How threads share the steps of a Program, in compiled code.

A step's items are dealt out evenly, and a thread that finishes early takes from a few others. A step ends
when its items are done, not when every thread arrives, so a slow, late or missing worker holds nobody up.
No thread touches more shared lines because there are more threads.
"""

from typing import Any

import numpy as np

from bankml_kernels.runtime.jit import inline, jit
from bankml_kernels.runtime.memory import CACHE_LINE
from bankml_kernels.simd import unrolled
from bankml_kernels.simd.threads import (
    atomic_add,
    atomic_load,
    call_entry,
    compare_and_swap,
    int64_pointer,
    nanoseconds,
    pause,
    prefetch_address,
    yield_core,
)

# Columns of a table of steps. A step of one share is thread 0's alone. Steps that run beside each other have
# the slots from 0 on, and follow those with DEALT items. UPCOMING is the first step from here that streams.
ENTRY, FRAME, ITEMS, GRAIN, SHARES, SLOT, DEALT, STREAM, ITEM_BYTES, UPCOMING, COLUMNS = range(11)
SLOTS = 8
# Columns of a trace: int64 (threads, steps, columns). A thread that took no item leaves its row at zero.
# Times are CLOCK_MONOTONIC's nanoseconds. Of the items taken, the stolen were dealt to another thread.
START, END, TAKEN, STOLEN, TRACE_COLUMNS = range(5)

# The shared board. Words that different threads write are 128 bytes apart, as caches fetch lines in pairs.
APART = 16
TEAMS = 8  # beyond so many shares, a team counts its own items, and reports once
TABLE, STEPS, THREADS, TRACE = range(4)
DONE, FAILED, TEAM_DONE = (APART * line for line in range(1, 4))
CLAIMED = TEAM_DONE + APART * TEAMS

PROBES = 4  # places, spread over the shares, at which a thread looks for work
AHEAD_BYTES = 256 << 10  # of its next weights, that a waiting thread brings into its level-2 cache
_LINES_A_SPIN, _SPINS_BEFORE_YIELDING = 8, 200


@inline
def relax(spins: int) -> None:
    if spins < _SPINS_BEFORE_YIELDING:
        pause()
    else:
        yield_core()  # with more threads than cores, the one we wait for may need this core


@inline
def _row(board: np.ndarray, step: int) -> Any:
    return int64_pointer(board[TABLE] + 8 * COLUMNS * step)


@inline
def share_start(items: int, shares: int, share: int) -> int:
    """The first shares get the odd items, and a step beside this one goes on dealing where it stopped."""
    return items // shares * share + min(share, items % shares)


@inline
def _own_weights(row: Any, threads: int, me: int) -> tuple[int, int]:
    """The addresses of the start of this thread's share."""
    shares = min(threads, row[SHARES])
    share = min(shares, (me - row[DEALT]) % threads)
    start = share_start(row[ITEMS], shares, share)
    items = min(row[ITEMS], share_start(row[ITEMS], shares, share + 1)) - start
    first = row[STREAM] + start * row[ITEM_BYTES]
    return first, first + min(AHEAD_BYTES, items * row[ITEM_BYTES])


@inline
def _wait(board: np.ndarray, items: int, ahead: int, ahead_end: int) -> int:
    """Until so many are done. Meanwhile it prefetches from `ahead` on, and returns how far it got."""
    spins = 0
    while atomic_load(board, DONE) < items:
        if ahead < ahead_end:
            for line in unrolled(_LINES_A_SPIN):
                prefetch_address(ahead + CACHE_LINE * line)
            ahead += CACHE_LINE * _LINES_A_SPIN
        else:
            relax(spins)
            spins += 1
    return ahead


@inline
def _call(board: np.ndarray, step: int, first: int, last: int) -> None:
    row = _row(board, step)
    if call_entry(row[ENTRY], row[FRAME], first, last):
        compare_and_swap(board, FAILED, -1, step)


@inline
def _drain(board: np.ndarray, step: int, base: int, shares: int, share: int) -> int:
    """Runs what is left of a share, and returns how many items that was."""
    row, taken = _row(board, step), 0
    start, end = share_start(row[ITEMS], shares, share), share_start(row[ITEMS], shares, share + 1)
    counter = CLAIMED + APART * ((share + row[DEALT]) % board[THREADS]) + row[SLOT]
    while True:
        claimed = atomic_load(board, counter)
        first = max(claimed - base, start)
        if first >= end:
            return taken
        # In whole grains, as kernels take tiles side by side.
        last = min(end, first + max(1, (end - first) // (3 * row[GRAIN])) * row[GRAIN])
        if compare_and_swap(board, counter, claimed, base + last):
            _call(board, step, first, last)
            taken += last - first


@inline
def _report(board: np.ndarray, row: Any, shares: int, share: int, done: int) -> None:
    if shares > TEAMS:
        size = -(-shares // TEAMS)
        team, counter = share // size, TEAM_DONE + APART * (share // size) + row[SLOT]
        start, end = size * team, min(shares, size * (team + 1))
        whole = share_start(row[ITEMS], shares, end) - share_start(row[ITEMS], shares, start)
        if atomic_add(board, counter, done) + done < whole:
            return
        board[counter], done = 0, whole
    atomic_add(board, DONE, done)


@inline
def _mark(board: np.ndarray, me: int, step: int, started: int, taken: int, stolen: int) -> None:
    if board[TRACE]:
        mark = int64_pointer(board[TRACE] + 8 * TRACE_COLUMNS * (me * board[STEPS] + step))
        mark[START], mark[END], mark[TAKEN], mark[STOLEN] = started, nanoseconds(), taken, stolen


@inline
def _share(board: np.ndarray, me: int, step: int, base: int) -> None:
    """Whoever finds work in a share goes on to the next, so thread 0 alone would reach them all."""
    row, taken, stolen = _row(board, step), 0, 0
    shares, own = min(board[THREADS], row[SHARES]), (me - row[DEALT]) % board[THREADS]
    probes = max(1, min(PROBES, shares - 1)) if own < shares or me == 0 else 0
    started = nanoseconds() if board[TRACE] else 0
    for probe in range(probes):
        share = (own + probe * shares // probes) % shares
        while True:
            done = _drain(board, step, base, shares, share)
            if done == 0:
                break
            taken, stolen = taken + done, stolen + done * (share != own)
            _mark(board, me, step, started, taken, stolen)
            _report(board, row, shares, share, done)
            share = (share + 1) % shares


@jit
def work(board: np.ndarray, me: Any, times: np.ndarray) -> None:
    """Items are numbered on through the whole job, so no claim is reset between steps.

    Thread 0 writes when it began each step, and when the last ended.
    """
    base, unreported, upcoming, ahead, ahead_end = 0, 0, -1, 0, 0
    for step in range(board[STEPS]):
        row = _row(board, step)
        is_alone = row[SHARES] == 1
        if unreported and not is_alone:
            atomic_add(board, DONE, unreported)
        if row[SLOT] == 0 and not unreported and (me == 0 or not is_alone):
            if row[UPCOMING] > upcoming:
                upcoming = row[UPCOMING]
                ahead, ahead_end = _own_weights(_row(board, upcoming), board[THREADS], me)
            ahead = _wait(board, base, ahead, ahead_end)
        if me == 0:
            times[step] = nanoseconds()
        if not is_alone:
            unreported = 0
            _share(board, me, step, base)
        elif me == 0 and row[ITEMS]:
            _call(board, step, 0, row[ITEMS])
            _mark(board, me, step, times[step], row[ITEMS], 0)
            unreported += row[ITEMS]
        base += row[ITEMS]
    if me == 0:
        _wait(board, base - unreported, 0, 0)
        times[board[STEPS]] = nanoseconds()
