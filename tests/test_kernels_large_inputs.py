"""Activations whose sums or scales are too large for the f16s that ggml keeps them in."""

from dataclasses import replace

import numpy as np
import pytest

import bankml
from bankml.gguf import dequantise, format_named
from bankml.matmul.catalogue import all_rungs
from bankml.matmul.conformance_cases import random_blocks
from bankml.reference import ggml
from bankml_kernels.matmul.kernel import GGML_ORDER

QUANTISED = ["Q1_0", "Q2_0", "Q4_0", "Q8_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"]


def operands(format, size):
    rng, layout = np.random.default_rng(0), format_named(format)
    x = np.stack([np.ones(512), rng.standard_normal(512)]) * size
    return random_blocks(layout, 40, 512 // layout.block_weights, rng), x.astype(np.float32)


def assert_near_the_float_product(kernel, format, size):
    blocks, x = operands(format, size)
    layer, expected = bankml.Linear(blocks, format, kernel), x @ dequantise(blocks, format).astype(float).T
    for ours, theirs in zip([*layer(x), layer(x[0])], [*expected, expected[0]], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=0.05 * theirs.std(), err_msg=repr(kernel))


@pytest.mark.parametrize("size", [80_000, 1e8])
@pytest.mark.parametrize("format", QUANTISED)
def test_fast_is_finite_and_right(format, size):
    assert_near_the_float_product("fast", format, size)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["Q1_0", "Q2_0", "Q4_0", "Q8_0", "Q4_1", "Q5_0", "Q2_K", "Q6_K"])
def test_so_is_what_fast_means_on_any_other_cpu(format):
    """A format for each use of the activations' sums: offsets and mins, in small blocks and in large."""
    for kernel in all_rungs(format):
        if kernel.order != GGML_ORDER:
            assert_near_the_float_product(replace(kernel, features=frozenset()), format, 1e8)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["Q1_0", "Q2_0", "Q8_0"])
def test_exact_overflows_just_where_ggml_does(format):
    blocks, x = operands(format, 1)
    x = np.concatenate([x * np.float32(size) for size in (80_000, 8.32e6, 8.33e6)])
    theirs = ggml.mul_mat(blocks, format, x)
    assert np.isfinite(theirs).all(axis=1).tolist() == [True, True, True, False, False, False]
    for kernel in all_rungs(format):
        if kernel.order == GGML_ORDER:
            ours = bankml.Linear(blocks, format, replace(kernel, features=frozenset()))(x)
            np.testing.assert_array_equal(ours, theirs, err_msg=kernel.name)
