import numpy as np
import pytest

from bankml import BankmlError
from bankml.gguf import can_dequantise, dequantise, format_named, quantise
from bankml.gguf.formats import FILE_TYPES, FORMATS_BY_ID
from bankml.reference import ggml
from support.gguf_files import ggml_block, ggml_quantise


def hard_values():
    rng = np.random.default_rng(0)
    normal = rng.standard_normal((300, 256))
    ties = rng.integers(-254, 255, (64, 256)) / 2
    ties[:, ::32] = 127
    sixteenths = rng.integers(-16, 17, (64, 256)) / 16  # ties for Q4_0 and Q2_0, and equal extremes
    beside = [
        np.nextafter(x.astype(np.float32), np.float32(to)) for x in (ties, sixteenths) for to in (0, 200)
    ]
    for rows in beside[:2]:
        rows[:, ::32] = 127
    lone = np.eye(256)[:40] * -3
    magnitudes = normal * 10.0 ** rng.integers(-46, 8, (300, 1))
    parts = [normal, ties, sixteenths, *beside, lone, magnitudes, np.zeros((1, 256)), -np.zeros((1, 256))]
    return np.concatenate(parts).astype(np.float32)


@pytest.mark.parametrize("name", ["F32", *FILE_TYPES])
def test_blocks_are_ggmls_bytes(name):
    values = hard_values()
    np.testing.assert_array_equal(quantise(values, name), ggml_quantise(values, format_named(name)))


@pytest.mark.parametrize("name", ["BF16", "Q4_1", "Q3_K", "IQ4_XS", "MXFP4", "TQ1_0"])
def test_ggml_quantises_to_its_other_types_in_pieces_as_it_does_whole(name):
    values = np.random.default_rng(0).standard_normal((1100, 512), np.float32)
    np.testing.assert_array_equal(quantise(values, name), ggml_quantise(values, format_named(name)))


def test_q1_0_sums_in_ggmls_order():
    """The mean sits on an f16 tie, which small terms break only if they are added to each other first."""
    values = np.full((1, 128), 2.0**-18, np.float32)
    values[0, 0] = 128 * (1 + 2.0**-11)
    blocks = quantise(values, "Q1_0")
    assert blocks[:, :2].view(np.float16) != np.float16(values.mean())
    np.testing.assert_array_equal(blocks, ggml_quantise(values, format_named("Q1_0")))


@pytest.mark.parametrize(
    "name", [f.name for f in FORMATS_BY_ID.values() if f.type_id and f.is_in_ggml and can_dequantise(f.name)]
)
def test_any_bytes_dequantise_to_ggmls_bits(name):
    blocks = np.random.default_rng(1).integers(0, 256, (300, format_named(name).row_bytes(256)), np.uint8)
    ours, theirs = dequantise(blocks, name), ggml.dequantise(blocks, name)
    finite = np.isfinite(theirs)
    assert finite.mean() > 0.8
    np.testing.assert_array_equal(ours.view(np.uint32)[finite], theirs.view(np.uint32)[finite])


def test_block_sizes_are_ggmls():
    for format in (each for each in FORMATS_BY_ID.values() if each.is_in_ggml):
        assert (format.block_weights, format.block_bytes) == ggml_block(format.type_id), format.name


def test_strided_and_empty_arrays():
    values = hard_values()[:300:2, ::2]
    np.testing.assert_array_equal(quantise(values, "q4_0"), ggml_quantise(values, format_named("Q4_0")))
    assert dequantise(quantise(values[:0], "Q1_0"), "Q1_0").shape == (0, 128)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: format_named("Q9"), "unknown tensor format 'Q9'"),
        (lambda: quantise(np.zeros((1, 576), np.float32), "Q1_0"), "multiple of 128 weights, not 576"),
        (lambda: quantise(np.zeros(32, np.float32), "Q8_0"), r"\(rows, cols\)"),
        (lambda: quantise(np.zeros((1, 256), np.float32), "Q8_K"), "cannot quantise to Q8_K"),
        (lambda: quantise(np.zeros((1, 256), np.float32), "IQ2_XS"), "only with an importance"),
        (lambda: quantise(np.full((1, 256), np.nan, np.float32), "IQ3_S"), "must be finite"),
        (lambda: quantise(np.ones((1, 256), np.float32), "Q4_K", np.ones(255)), "each of 256 columns"),
        (lambda: quantise(np.ones((1, 256), np.float32), "Q4_K", -np.ones(256)), "not negative"),
        (lambda: dequantise(np.zeros((1, 17), np.uint8), "Q1_0"), "multiple of 18 bytes"),
        (lambda: dequantise(np.zeros((1, 4), np.uint8), "I32"), "cannot dequantise I32"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(BankmlError, match=message):
        call()
