"""Every rung against float64 and ggml. Rungs for a wider CPU run in the SIMD layer's emulation."""

import numpy as np
import pytest

import bankml
from bankml.bench.conformance import check_on_any_cpu
from bankml.bench.conformance_cases import random_blocks
from bankml.gguf import format_named
from bankml.matmul.catalogue import all_rungs, resolve_kernel
from bankml.reference import ggml
from bankml_kernels.activations import Q8
from bankml_kernels.kernel import GGML_ORDER

TUNED = ["Q1_0", "Q2_0", "Q4_0", "Q8_0"]
EXACT = ["Q1_0", "Q2_0", "Q8_0"]


def rung_cases():
    for format in [*TUNED, "F16", "BF16", "F32"]:
        for kernel in all_rungs(format):
            is_default = format in TUNED and kernel is resolve_kernel(format, "fast")
            yield pytest.param(
                kernel, id=f"{format}-{kernel.name}", marks=() if is_default else pytest.mark.slow
            )


def operands(format, rows, blocks, tokens, seed=0):
    rng, layout = np.random.default_rng(seed), format_named(format)
    x = rng.standard_normal((tokens, blocks * layout.block_weights), np.float32)
    return random_blocks(layout, rows, blocks, rng), x


@pytest.mark.parametrize("kernel", list(rung_cases()))
def test_every_rung_conforms(kernel):
    result = check_on_any_cpu(kernel)
    assert result.failures == ()
    assert result.compared_rows > 0
    if kernel.order == GGML_ORDER:
        assert result.exact_rows == result.compared_rows


@pytest.mark.parametrize("format", TUNED)
def test_reference_follows_ggmls_generic_dot(format):
    """Whether ggml's compiler fuses the last multiply-add depends on the CPU. One block has none."""
    for count in 1, 9:
        blocks, x = operands(format, 50, count, 1)
        ours, theirs = (
            bankml.Linear(blocks, format, "reference")(x[0]),
            ggml.generic_dot(blocks, format, x[0]),
        )
        np.testing.assert_allclose(ours, theirs.ravel(), rtol=0, atol=1e-6 * theirs.std() * (count > 1))


@pytest.mark.parametrize("format", EXACT)
def test_exact_has_ggmls_bits_on_seeded_shapes(format):
    shapes = np.random.default_rng(1).integers(1, [300, 24, 20], (12, 3)).tolist()
    for seed, shape in enumerate(shapes):
        blocks, x = operands(format, *shape, seed)
        ours = bankml.Linear(blocks, format, "exact")(x)
        assert ours.tobytes() == ggml.mul_mat(blocks, format, x, threads=2).tobytes(), shape


@pytest.mark.parametrize("format", [*TUNED, "F16"])
def test_neither_threads_nor_batching_change_a_bit(format):
    blocks, x = operands(format, 1500, 12, 9)
    alone = bankml.Linear(blocks, format, threads=1)
    expected = np.stack([alone(token) for token in x])
    for threads in 1, 2, 5:
        assert bankml.Linear(blocks, format, threads=threads)(x).tobytes() == expected.tobytes()


def test_activations_are_ggmls_q8_0_bytes():
    rng = np.random.default_rng(2)
    x = rng.standard_normal((90, 64), np.float32) * np.logspace(-44, 6, 90, dtype=np.float32)[:, None]
    x[0], x[1] = 0, np.tile([127, *(np.arange(31) - 15.5)], 2)  # zeros, and ties
    prepared = Q8.allocate(*x.shape)
    Q8.step(x, prepared).call()
    theirs = ggml.quantise_activations(x).reshape(-1, 34)
    assert prepared.q.tobytes() == theirs[:, 2:].tobytes()
    assert prepared.d.astype(np.float16).tobytes() == theirs[:, :2].tobytes()
