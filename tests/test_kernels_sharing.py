"""How threads share steps, on more threads than this machine has cores."""

from collections import Counter
from dataclasses import replace

import numba
import numpy as np
import pytest

import bankml
from bankml.matmul.catalogue import all_rungs
from bankml.matmul.linear import projection_steps
from bankml_kernels.runtime import pool, sharing
from bankml_kernels.runtime.memory import aligned_zeros
from bankml_kernels.runtime.program import Program, Split, Step, native_call, step_table, tracing


@numba.njit
def stir(target, places, source):
    for i in range(len(target)):
        target[i] = (3 * target[i] + source[(places[i] * 7 + 1) % len(source)] + source[-1]) % 1009


def random_program(seed):
    """Groups of steps that read one array, and write others. Any lost, doubled or early item shows."""
    rng, steps = np.random.default_rng(seed), []
    arrays = [rng.integers(0, 1009, size) for size in (1, 2, 3, 9, 16, 17, 33, 64, 65, 100, 130, 200)]
    for _ in range(40):
        source, *targets = (arrays[i] for i in rng.permutation(len(arrays))[: rng.integers(2, 12)])
        for place, target in enumerate(targets):
            arguments = Split(target), Split(np.arange(len(target))), source
            streamed = target if rng.random() < 0.7 else None
            steps.append(
                Step(stir, arguments, int(rng.choice([1, 2, 5])), streamed=streamed, beside=place > 0)
            )
    return arrays, steps


def expected_of(seed):
    arrays, steps = random_program(seed)
    for step in steps:
        step.call()
    return [array.tolist() for array in arrays]


@pytest.mark.parametrize("threads", [1, 2, 3, 9, 20, 64])
def test_steps_alone_shared_and_side_by_side_run_each_item_once_and_in_order(threads):
    for seed in range(10):
        arrays, steps = random_program(seed)
        with tracing() as traces:
            Program(steps).run(threads)
        assert [array.tolist() for array in arrays] == expected_of(seed)
        taken = traces[0].marks[..., sharing.TAKEN].sum(axis=0)
        assert taken.tolist() == [step.args[0].items for step in steps]


@pytest.mark.parametrize("threads", [2, 7, 64, 512])
def test_the_caller_does_it_all_if_no_worker_ever_comes(threads, monkeypatch):
    lonely = pool._Pool()
    monkeypatch.setattr(lonely, "_workers", [None] * threads)
    monkeypatch.setattr(lonely, "_wake", lambda count: None)
    arrays, steps = random_program(threads)
    table, _frames = step_table(steps, [native_call(step) for step in steps])
    lonely.run(table, threads)
    assert [array.tolist() for array in arrays] == expected_of(threads)


@pytest.mark.parametrize(
    ("format", "rows", "most"),
    [
        ("Q1_0", [2048, 1024, 1024], 1),
        ("Q1_0", [6144, 6144], 3),
        ("Q4_0", [2048, 1024, 1024], 2),
        ("Q4_0", [2048], 1),
        ("Q4_0", [576, 192, 192], 1),
    ],
)
def test_matrices_of_one_input_are_dealt_evenly_to_64_threads_together(format, rows, most):
    """The widest tiles there are: 64 rows at Q1_0, and 32 otherwise."""
    kernel = replace(all_rungs(format)[-1], features=frozenset())
    layers = [bankml.Linear(np.zeros((count, 72), np.uint8), format, kernel) for count in rows]
    x, outs = (
        aligned_zeros((1, layers[0].cols), np.float32),
        [aligned_zeros((1, n), np.float32) for n in rows],
    )
    steps = projection_steps(layers, x, outs, {})[1:]
    table, _ = step_table(steps, [(0, [])] * len(steps))
    assert table[:, sharing.SLOT].tolist() == list(range(len(rows)))
    tiles = Counter()
    for items, shares, dealt in table[:, [sharing.ITEMS, sharing.SHARES, sharing.DEALT]].tolist():
        starts = [sharing.share_start(items, min(64, shares), share) for share in range(min(64, shares) + 1)]
        tiles.update({(dealt + share) % 64: size for share, size in enumerate(np.diff(starts))})
    assert (max(tiles.values()), tiles.total()) == (most, sum(rows) // kernel.tile_rows)


def test_matmuls_into_one_output_wait_for_each_other():
    """Some kernels read their output back, and the compute ceiling repeats one matmul."""
    layer = bankml.Linear(np.zeros((256, 18), np.uint8), "Q1_0")
    first, second = aligned_zeros((2, 1, 256), np.float32)
    steps = projection_steps([layer] * 3, aligned_zeros((1, 128), np.float32), [first, second, first], {})
    assert [step.beside for step in steps] == [False, False, True, False]
