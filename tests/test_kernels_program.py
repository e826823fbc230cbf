"""Programs and the thread pool."""

import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numba
import numpy as np
import pytest

from bankml_kernels.runtime.bandwidth import READ_PATTERNS, read_step
from bankml_kernels.runtime.memory import huge_empty
from bankml_kernels.runtime.program import Program, Split, Step


class Line(NamedTuple):
    slope: float
    offsets: np.ndarray


@numba.njit
def add_reversed(counts, indices, source):
    for i in range(len(counts)):
        counts[i] += source[len(source) - 1 - indices[i]] % 7 + 1


@numba.njit
def along_columns(out, line, shift, negate):
    for row in range(out.shape[0]):
        for col in range(out.shape[1]):
            out[row, col] = (line.slope * row + line.offsets[col] + shift) * (-1 if negate else 1)


def ping_pong(steps=200, items=37):
    """Each step reads what other threads wrote in the last, so a lost, doubled or early item shows."""
    a, b, indices = np.zeros(items, np.int64), np.arange(items), Split(np.arange(items))
    return a, [
        Step(add_reversed, (Split(into), indices, source)) for into, source in [(a, b), (b, a)] * steps
    ]


def ping_pong_result(threads):
    result, steps = ping_pong()
    program = Program(steps)
    for _ in range(20):
        program.run(threads)
    return result.tolist()


@pytest.fixture(scope="module")
def expected():
    result, steps = ping_pong()
    for step in steps * 20:
        step.call()
    return result.tolist()


@pytest.mark.parametrize("threads", [1, 2, 3, 8])
def test_each_item_runs_once_and_steps_run_in_order(threads, expected):
    assert ping_pong_result(threads) == expected


def test_python_threads_may_run_programs_at_once(expected):
    with ThreadPoolExecutor(4) as callers:
        assert list(callers.map(ping_pong_result, [2, 3, 1, 2])) == [expected] * 4


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_a_pool_of_its_own(expected):
    ping_pong_result(2)
    with multiprocessing.get_context("fork").Pool(1) as child:
        assert child.apply_async(ping_pong_result, [2]).get(timeout=120) == expected


def test_arguments_arrive_as_given_and_ragged_slices_are_clipped():
    padded, offsets = np.zeros((3, 12)), np.arange(10.0)
    line = Line(0.25, Split(offsets, unit=4))
    seconds = Program([Step(along_columns, (Split(padded[:, :10], 1, 4), line, np.float32(1.5), True))]).run(
        3
    )
    assert np.array_equal(padded[:, :10], -(0.25 * np.arange(3)[:, None] + offsets + 1.5))
    assert not padded[:, 10:].any()
    assert seconds.shape == (1,)


def test_python_steps_run_in_their_place():
    result, steps = ping_pong(1, 4)
    seen = []
    seconds = Program([steps[0], Step(lambda a: seen.append(a.tolist()), (Split(result),)), steps[1]]).run(2)
    assert seen == [[4, 3, 2, 1]]
    assert len(seconds) == 3


def test_a_kernels_exception_reaches_the_caller_and_the_pool_survives(expected):
    @numba.njit(boundscheck=True)
    def overrun(values):
        values[len(values)] = 1

    with pytest.raises(IndexError):
        Program([Step(overrun, (Split(np.zeros(64)),))]).run(2)
    assert ping_pong_result(2) == expected


def test_split_arguments_must_agree():
    with pytest.raises(ValueError, match="disagree"):
        Program([Step(add_reversed, (Split(np.arange(4)), Split(np.arange(5)), np.arange(4)))])


@pytest.mark.parametrize("pattern", READ_PATTERNS)
def test_the_floor_reads_every_byte_once(pattern):
    data = huge_empty(64 * 10007)
    data[:] = np.random.default_rng(0).integers(0, 256, len(data))
    step = read_step(pattern, data)
    Program([step]).run(2)
    assert step.args[1].array.sum() == data.view(np.uint64).sum()


def test_a_caller_pinned_to_one_cpu_leaves_the_workers_where_they_are():
    allowed = os.sched_getaffinity(0)
    program = Program([read_step("1 stream", np.zeros(2**17, np.uint8))])
    program.run(2)
    (worker,) = (thread.native_id for thread in threading.enumerate() if thread.name == "bankml-1")
    os.sched_setaffinity(worker, {max(allowed)})
    os.sched_setaffinity(0, {min(allowed)})
    try:
        program.run(2)
        assert os.sched_getaffinity(worker) == {max(allowed)}
    finally:
        os.sched_setaffinity(0, allowed)
        os.sched_setaffinity(worker, allowed)
