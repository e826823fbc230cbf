"""bankml.Linear: choosing kernels, and bad input."""

from dataclasses import replace

import numpy as np
import pytest

import bankml
from bankml.gguf import format_named
from bankml.matmul.conformance_cases import random_blocks

BLOCKS = random_blocks(format_named("Q4_0"), 21, 2, np.random.default_rng(0))


def test_input_may_be_any_real_array_of_the_right_shape():
    layer = bankml.Linear(BLOCKS, "q4_0", "FAST")
    x = np.random.default_rng(0).integers(-9, 9, (600, 64))
    expected = layer(x.astype(np.float32))
    assert (expected.shape, expected.dtype) == ((600, 21), np.float32)
    assert np.array_equal(layer(np.asfortranarray(x)), expected)
    assert np.array_equal(layer(x[599].tolist()), expected[599])
    assert layer(x[:0]).shape == (0, 21)


def test_strided_blocks_are_read_rightly_and_left_alone():
    x, before = np.arange(64, dtype=np.float32), BLOCKS.copy()
    assert np.array_equal(bankml.Linear(BLOCKS[::2], "Q4_0")(x), bankml.Linear(BLOCKS, "Q4_0")(x)[::2])
    assert np.array_equal(BLOCKS, before)
    assert BLOCKS.flags.writeable


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((BLOCKS, "Q9_9"), "unknown tensor format"),
        ((BLOCKS[:, :20], "Q4_0"), "multiple of 18 bytes"),
        ((BLOCKS.astype(np.int32), "Q4_0"), "uint8"),
        ((BLOCKS[0], "Q4_0"), "shape"),
        ((BLOCKS[:0], "Q4_0"), "shape"),
        ((BLOCKS, "Q4_0", "turbo"), "no kernel named 'turbo'"),
        ((BLOCKS, "Q4_0", "exact"), "Q4_0 has no exact kernel"),
        ((BLOCKS, "Q4_0", 3), "a name or a bankml.Kernel"),
        ((BLOCKS, "Q4_0", bankml.ladder("Q1_0")[0]), "multiplies Q1_0 weights"),
        ((BLOCKS, "Q4_0", replace(bankml.ladder("Q4_0")[0], features=frozenset({"sve9"}))), "needs sve9"),
        ((BLOCKS, "Q4_0", replace(bankml.ladder("Q4_0")[0], tile_rows=4)), "6 tiles"),
        ((BLOCKS, "Q4_0", "fast", 0), "threads"),
        ((BLOCKS, "Q4_0", "fast", 1.5), "threads"),
    ],
)
def test_a_bad_layer_is_refused_with_its_cause(arguments, cause):
    with pytest.raises(bankml.BankmlError, match=cause):
        bankml.Linear(*arguments)


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (np.ones(63), "shape"),
        (np.ones((2, 2, 64)), "shape"),
        (["a"] * 64, "real"),
        (np.full(64, np.nan), "NaN"),
    ],
)
def test_bad_input_is_refused_with_its_cause(x, cause):
    with pytest.raises(bankml.BankmlError, match=cause):
        bankml.Linear(BLOCKS, "Q4_0")(x)


@pytest.mark.parametrize(("rows", "tokens"), [(32, 2), (357, 16), (357, 37), (512, 17)])
def test_a_prompt_of_lookups_has_each_tokens_own_bits_across_strips_and_odd_tiles(rows, tokens):
    rng, rungs = np.random.default_rng(rows), bankml.ladder("Q1_0")
    blocks, x = random_blocks(format_named("Q1_0"), rows, 3, rng), rng.standard_normal((tokens, 384))
    for kernel in [rung for rung in rungs if rung.name.startswith("lookup")] or rungs[-1:]:
        layer = bankml.Linear(blocks, "Q1_0", kernel, threads=2)
        assert layer(x).tobytes() == np.stack([layer(token) for token in x]).tobytes()
