"""Every rung against float64 and ggml. Rungs for a wider CPU run in the SIMD layer's emulation."""

from dataclasses import replace

import numpy as np
import pytest

import bankml
from bankml.conformance.check import check_on_any_cpu
from bankml.gguf import format_named
from bankml.matmul.catalogue import all_rungs, resolve_kernel
from bankml.matmul.conformance_cases import random_blocks
from bankml.matmul.rungs import runs_here
from bankml.reference import ggml
from bankml_kernels.activations import Q8
from bankml_kernels.formats.record import Coded
from bankml_kernels.formats.registry import RECORDS
from bankml_kernels.matmul.bf16 import PAIRED
from bankml_kernels.matmul.kernel import GGML_ORDER
from bankml_kernels.matmul.permute import PERMUTE
from bankml_kernels.matmul.summed import Q8_1, Q8_K

TUNED = ["Q1_0", "Q2_0", "Q4_0", "Q8_0"]
EXACT = ["Q1_0", "Q2_0", "Q8_0"]
GENERATED = [name for name, record in RECORDS.items() if isinstance(record, Coded) and name not in TUNED]
# A decoder is the same on every CPU. These differ in all that is not: sums, scales, mins, floats and codes.
EMULATED = ["Q4_1", "Q2_K", "Q6_K", "IQ4_XS", "NVFP4", "PTQ1_0", "IQ3_XXS"]
# No part of a tile is smaller than a word a row, and a grid's eighth signs are stored.
GROWTH = dict.fromkeys(["IQ4_XS", "PTQ1_0", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ3_XXS"], 1.1)


# These cross one rung's width with another's product, so a few formats stand for the rest.
CROSSED = {"avxvnni": ["Q6_K"], "avx512bw": ["Q6_K", "IQ4_XS", "IQ2_XS"]}


def is_worth_compiling(kernel):
    formats = CROSSED.get(kernel.name.rpartition("_")[2], GENERATED)
    return (
        kernel.format in formats
        or kernel.format not in GENERATED
        or kernel is bankml.ladder(kernel.format)[-1]
    )


def rung_cases():
    for format in RECORDS:
        for kernel in filter(is_worth_compiling, all_rungs(format)):
            is_default = format in TUNED and kernel is resolve_kernel(format, "fast")
            is_crossed = kernel.name.endswith(tuple(CROSSED))
            if runs_here(kernel) or is_crossed or format in EMULATED or format not in GENERATED:
                marks = () if is_default else pytest.mark.slow
                yield pytest.param(kernel, id=f"{format}-{kernel.name}", marks=marks)


def operands(format, rows, blocks, tokens, seed=0):
    rng, layout = np.random.default_rng(seed), format_named(format)
    x = rng.standard_normal((tokens, blocks * layout.block_weights), np.float32)
    return random_blocks(layout, rows, blocks, rng), x


@pytest.mark.parametrize("kernel", list(rung_cases()))
def test_every_rung_conforms(kernel):
    result = check_on_any_cpu(kernel)
    assert result.failures == ()
    assert (result.compared_rows > 0) == format_named(kernel.format).is_in_ggml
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
@pytest.mark.parametrize("format", [name for name in GENERATED if format_named(name).is_in_ggml])
def test_every_rung_gives_ggmls_products_but_for_rounding(format):
    """A wrong kind of activations would be off by a thousand times as much."""
    blocks, x = operands(format, 40, 9, 70)
    for kernel in filter(is_worth_compiling, bankml.ladder(format)):
        assert kernel.activations.scheme == ggml.activation_format(format)
        layer = bankml.Linear(blocks, format, kernel)
        theirs = ggml.mul_mat(blocks, format, x)
        np.testing.assert_allclose(layer(x), theirs, rtol=0, atol=1e-5 * theirs.std(), err_msg=kernel.name)


@pytest.mark.slow
@pytest.mark.parametrize("format", GENERATED)
def test_tuned_rungs_agree_to_the_bit_in_any_batch_and_add_few_bytes(format):
    blocks, x = operands(format, 288, 3, 135)
    alone = bankml.Linear(blocks, format, threads=1)
    expected = np.stack([alone(token) for token in x])
    for kernel in filter(is_worth_compiling, bankml.ladder(format)[1:]):
        layer = bankml.Linear(blocks, format, kernel, threads=3)
        assert 1 <= layer.weights.nbytes / blocks.nbytes <= GROWTH.get(format, 1)
        for tokens in *range(1, 14), 132, 133, 135:
            assert layer(x[:tokens]).tobytes() == expected[:tokens].tobytes(), (kernel.name, tokens)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("isa", "layout"),
    [
        ("avx2", {"block": 96, "bits": 5, "levels": 32, "group": 8, "scale_bits": 4, "mins": True}),
        ("avx2", {"block": 256, "bits": 8, "group": 16, "scale_bits": 8, "mins": True}),
        ("avx2", {"block": 128, "bits": 7, "levels": 100}),
        ("avx2", {"block": 64, "bits": 2, "levels": [-64, 0, 3, 64]}),
        ("avx512", {"block": 512, "bits": 7, "group": 64, "scale_bits": 7}),
        ("sdot", {"block": 32, "bits": 8, "mins": True}),
        ("sdot", {"block": 32, "bits": 1}),
    ],
    ids=str,
)
def test_kernels_are_generated_for_records_unlike_any_of_ggmls(isa, layout):
    if isinstance(count := layout.get("levels"), int):
        layout = layout | {"levels": np.random.default_rng(0).permutation(256)[:count] - 128}
    (kernel,) = (k for k in all_rungs(bankml.define_format("ODD", **layout).name) if k.name.endswith(isa))
    assert check_on_any_cpu(kernel).failures == ()


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "tokens"), [(256, 1), (421, 1), (421, 33), (768, 65)])
def test_permutes_have_the_byte_kernels_bits_across_strips_passes_and_odd_tiles(rows, tokens):
    blocks, x = operands("Q1_0", rows, 3, tokens)
    ours = bankml.Linear(blocks, "Q1_0", replace(PERMUTE, features=frozenset()), threads=1)
    assert ours.weights.nbytes == ours.padded_rows * blocks.shape[1]
    assert ours(x).tobytes() == bankml.Linear(blocks, "Q1_0", "interleaved_avx2")(x).tobytes()


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "tokens"), [(96, 16), (128, 16), (421, 37), (2400, 33)])
def test_shared_tables_have_the_byte_kernels_bits_across_strips_and_odd_tokens(rows, tokens):
    blocks, x = operands("Q1_0", rows, 3, tokens)
    ours = bankml.Linear(blocks, "Q1_0", "lookup_avx2", threads=1)
    assert ours(x).tobytes() == bankml.Linear(blocks, "Q1_0", "interleaved_avx2")(x).tobytes()


@pytest.mark.parametrize("cols", [1, 64, 333])
def test_paired_bf16_rounds_activations_as_ggml_does_in_any_batch(cols):
    blocks, x = operands("BF16", 70, cols, 23)
    layer = bankml.Linear(blocks, "BF16", replace(PAIRED, features=frozenset()))
    alone = np.stack([layer(token) for token in x])
    theirs = np.concatenate([ggml.mul_mat(blocks, "BF16", token[None]) for token in x])
    np.testing.assert_allclose(alone, theirs, rtol=0, atol=1e-5 * theirs.std())
    for tokens in 2, 7, 13, 23:
        assert layer(x[:tokens]).tobytes() == alone[:tokens].tobytes()


@pytest.mark.parametrize("format", EXACT)
def test_exact_has_ggmls_bits_on_seeded_shapes(format):
    shapes = np.random.default_rng(1).integers(1, [300, 24, 20], (12, 3)).tolist()
    for seed, shape in enumerate(shapes):
        blocks, x = operands(format, *shape, seed)
        ours = bankml.Linear(blocks, format, "exact")(x)
        assert ours.tobytes() == ggml.mul_mat(blocks, format, x, threads=2).tobytes(), shape


@pytest.mark.parametrize("format", [*TUNED, "F16"])
def test_neither_threads_nor_batching_change_a_bit(format):
    blocks, x = operands(format, 1500, 12, 11)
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
