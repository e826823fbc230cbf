"""Every rung against float64 and ggml. Rungs for a wider CPU run in the SIMD layer's emulation."""

from dataclasses import replace

import numpy as np
import pytest

import bankml
from bankml.conformance.check import check_on_any_cpu
from bankml.gguf import format_named
from bankml.matmul.catalogue import all_rungs, resolve_kernel
from bankml.matmul.conformance_cases import random_blocks
from bankml.reference import ggml
from bankml_kernels.activations import Q8
from bankml_kernels.matmul.kernel import GGML_ORDER
from bankml_kernels.matmul.permute import PERMUTE
from bankml_kernels.matmul.summed import Q8_1, Q8_K

TUNED = ["Q1_0", "Q2_0", "Q4_0", "Q8_0"]
MIXED_IN = ["Q4_K", "Q5_K", "Q6_K", "Q4_1", "Q5_0", "Q5_1"]
EXACT = ["Q1_0", "Q2_0", "Q8_0"]


def rung_cases():
    for format in [*TUNED, *MIXED_IN, "F16", "BF16", "F32"]:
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


@pytest.mark.slow
@pytest.mark.parametrize("format", MIXED_IN)
def test_every_rung_gives_ggmls_products_but_for_rounding(format):
    """A wrong kind of activations would be off by a thousand times as much."""
    blocks, x = operands(format, 40, 9, 70)
    for kernel in bankml.ladder(format):
        assert kernel.activations.scheme == ggml.activation_format(format)
        layer = bankml.Linear(blocks, format, kernel)
        # As GCC 12 builds it for Zen 4, ggml's generic Q5_0 is far from its own mul_mat and from the truth.
        is_generic = kernel.name == "reference" and format != "Q5_0"
        theirs = (ggml.generic_dot if is_generic else ggml.mul_mat)(blocks, format, x)
        np.testing.assert_allclose(layer(x), theirs, rtol=0, atol=1e-5 * theirs.std(), err_msg=kernel.name)


@pytest.mark.slow
@pytest.mark.parametrize("format", MIXED_IN)
def test_tuned_rungs_agree_to_the_bit_in_any_batch_and_add_no_bytes(format):
    blocks, x = operands(format, 288, 3, 135)
    alone = bankml.Linear(blocks, format, threads=1)
    expected = np.stack([alone(token) for token in x])
    for kernel in bankml.ladder(format)[1:]:
        layer = bankml.Linear(blocks, format, kernel, threads=3)
        assert layer.weights.nbytes == blocks.nbytes
        for tokens in *range(1, 14), 64, 65, 135:
            assert layer(x[:tokens]).tobytes() == expected[:tokens].tobytes(), (kernel.name, tokens)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "tokens"), [(256, 1), (421, 1), (421, 33), (768, 65)])
def test_permutes_have_the_byte_kernels_bits_across_strips_passes_and_odd_tiles(rows, tokens):
    blocks, x = operands("Q1_0", rows, 3, tokens)
    ours = bankml.Linear(blocks, "Q1_0", replace(PERMUTE, features=frozenset()), threads=1)
    assert ours.weights.nbytes == ours.padded_rows * blocks.shape[1]
    assert ours(x).tobytes() == bankml.Linear(blocks, "Q1_0", "interleaved_avx2")(x).tobytes()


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
    too_small = np.float32(127 * 2.0**-128)  # 127 over it overflows, and 127 over the next does not
    x[2], x[3] = too_small, np.nextafter(too_small, np.float32(1))
    prepared = Q8.allocate(*x.shape)
    Q8.step(x, prepared).call()
    theirs = ggml.quantise_activations(x).reshape(-1, 34)
    assert prepared.q.tobytes() == theirs[:, 2:].tobytes()
    assert prepared.d.astype(np.float16).tobytes() == theirs[:, :2].tobytes()


def awkward_activations(largest_power):
    rng = np.random.default_rng(3)
    x = (
        rng.standard_normal((200, 512), np.float32)
        * np.logspace(-44, largest_power, 200, dtype=np.float32)[:, None]
    )
    x[0], x[1] = 0, np.tile([127, *(np.arange(31) - 15.5)], 16)  # zeros, and ties
    x[2], x[3] = np.tile([1, -3, 3, 2], 128), np.tile([1, 3, -3, 2], 128)  # the first extreme gives the sign
    x[4], x[5] = 5, -5
    return x


def test_activations_are_ggmls_q8_1_bytes():
    x = awkward_activations(6)
    prepared = Q8_1.allocate(*x.shape)
    Q8_1.step(x, prepared).call()
    theirs = ggml.quantise_activations(x, "Q8_1").reshape(-1, 36)
    assert prepared.q.tobytes() == theirs[:, 4:].tobytes()
    ours, halves = np.stack([prepared.d.ravel(), prepared.s.ravel()], -1), theirs[:, :4].view(np.float16)
    fits = np.isfinite(halves)
    assert ours[fits].tobytes() == halves[fits].astype(np.float32).tobytes()
    assert 65504 < np.abs(ours[~fits]).min() <= np.abs(ours).max() < np.inf


def test_activations_are_ggmls_q8_k_bytes():
    x = awkward_activations(37)
    prepared = Q8_K.allocate(*x.shape)
    Q8_K.step(x, prepared).call()
    theirs = ggml.quantise_activations(x, "Q8_K").reshape(-1, 292)
    assert prepared.d.tobytes() == theirs[:, :4].tobytes()
    assert prepared.q.tobytes() == theirs[:, 4:260].tobytes()
    sums_of_16 = theirs[:, 260:].view(np.int16).astype(int).ravel()
    assert np.array_equal(prepared.sums.ravel(), sums_of_16.reshape(-1, 2).sum(axis=1))
    assert np.array_equal(prepared.bias.ravel(), -32 * sums_of_16)
    assert np.array_equal(prepared.pair_bias.reshape(-1, 2).sum(axis=1), -32 * sums_of_16)
