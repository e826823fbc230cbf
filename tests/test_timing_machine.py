"""What the runner does to real threads and real memory."""

import os
import threading
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from bankml.bench.contenders import wake_our_threads
from bankml.timing import turns, workers_apart
from bankml.timing.pages import Pages
from bankml_kernels.runtime.jit import jit
from bankml_kernels.runtime.memory import HUGE_PAGE, huge_empty
from bankml_kernels.simd.threads import atomic_load, nanoseconds


def test_workers_are_kept_off_our_cpu_and_let_back_even_after_an_interrupt():
    allowed, done = os.sched_getaffinity(0), threading.Event()
    worker = threading.Thread(target=done.wait, daemon=True)
    worker.start()
    with suppress(KeyboardInterrupt), workers_apart(2):
        ours, theirs = os.sched_getaffinity(0), os.sched_getaffinity(worker.native_id)
        raise KeyboardInterrupt
    assert os.sched_getaffinity(0) == os.sched_getaffinity(worker.native_id) == allowed
    done.set()
    assert (len(ours), theirs) == (1, allowed - ours or allowed)


@jit
def spin(state, duration):
    end = nanoseconds() + duration
    state[0] = 1
    while nanoseconds() < end and not atomic_load(state, 1):
        pass
    state[0] = 2


@pytest.mark.parametrize(("patience", "duration", "found"), [(30, 2 * 10**8, 2), (0.01, 10**12, 1)])
def test_a_spinning_worker_is_waited_for_but_not_for_ever(monkeypatch, patience, duration, found):
    monkeypatch.setattr(turns, "_LONGEST_WAIT_SECONDS", patience)
    wake_our_threads(2)
    spin(np.zeros(2, np.int64), 0)
    state = np.zeros(2, np.int64)
    worker = threading.Thread(target=spin, args=(state, duration))
    worker.start()
    while not state[0]:
        os.sched_yield()
    turns.wait_for_idle_workers()
    seen, state[1] = state[0], 1
    worker.join()
    assert seen == found


def test_a_worker_that_one_listing_leaves_out_is_still_waited_for(monkeypatch):
    """Linux can skip a live thread when another ends during the listing."""
    worker, asked = Path("1"), []
    for listings in iter([[], [worker]]), iter([[worker], []]):
        monkeypatch.setattr(turns, "_TASKS", SimpleNamespace(iterdir=listings.__next__))
        monkeypatch.setattr(turns, "_is_running", asked.append)
        turns.wait_for_idle_workers()
    assert asked == [worker, worker]


def frames(arrays):
    """The physical page at each array's start, which Linux tells only to root."""
    with Path("/proc/self/pagemap").open("rb", buffering=0) as table:
        entries = [os.pread(table.fileno(), 8, array.ctypes.data // 4096 * 8) for array in arrays]
    return {int.from_bytes(entry, "little") % 2**55 for entry in entries}


def test_pages_change_owners_and_keep_their_contents():
    a, b = (huge_empty(16 * HUGE_PAGE) for _ in range(2))
    for seed, array in enumerate((a, b)):
        array[:] = np.random.default_rng(seed).integers(256, size=len(array), dtype=np.uint8)
    contents, had = (a.copy(), b.copy()), frames(np.split(a, 16))
    pages = Pages([*np.split(a, 64), b])
    pages.exchange()
    assert pages.moved == 32
    np.testing.assert_array_equal((a, b), contents)
    assert os.geteuid() or had & frames(np.split(b, 16))


def test_a_mapped_file_and_a_neighbours_memory_stay_where_they_are(tmp_path):
    (tmp_path / "weights").write_bytes(bytes(4 * HUGE_PAGE))
    mapped, memory = np.memmap(tmp_path / "weights", mode="r"), huge_empty(8 * HUGE_PAGE)
    pages = Pages([mapped, memory[100 : 3 * HUGE_PAGE + 100], memory[3 * HUGE_PAGE + 4096 : 4 * HUGE_PAGE]])
    pages.exchange()
    assert pages.moved == 2
