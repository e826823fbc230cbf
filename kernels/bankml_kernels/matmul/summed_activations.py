"""ggml's Q8_1 and Q8_K activations. They carry sums of their values, for weights that have an offset."""

from typing import NamedTuple

import numpy as np

from bankml_kernels.activations import OVERFLOWS_HALF, Activations, quantise_span, to_half
from bankml_kernels.blocks import SPAN
from bankml_kernels.runtime.jit import inline, jit
from bankml_kernels.simd import (
    Vec,
    absolute,
    bitcast,
    convert,
    halves,
    load,
    max_lanes,
    maximum,
    splat,
    store,
    sum_lanes,
    unrolled,
)

SUPERBLOCK = 256
Q6_K_ZERO = 32
# Adding it rounds to a whole number, ties to even, and leaves that number in the float's low bits.
_ROUNDER = np.float32(3 << 22)

f32x16, f32x32 = Vec("f32", 16), Vec("f32", SPAN)
i8x16, i8x32, i32x16 = Vec("i8", 16), Vec("i8", SPAN), Vec("i32", 16)


class Summed(NamedTuple):
    q: np.ndarray  # int8, one for each value
    d: np.ndarray  # float32, the scale of each 32 values
    s: np.ndarray  # float32, their sum, rounded to half precision unless it is too large for that


@jit
def _quantise_q8_1(x: np.ndarray, into: Summed) -> None:
    for span in range(len(into.d)):
        codes, into.d[span] = quantise_span(x, span)
        store(into.q, SPAN * span, convert(i8x32, codes))
        unrounded_scale = max_lanes(absolute(load(f32x32, x, SPAN * span))) / np.float32(127)
        # Codes are -128 only where their factor overflowed, and ggml's sum of those wraps around to zero.
        exact = sum_lanes(codes) if max_lanes(codes) != -128 else 0
        total = unrounded_scale * np.float32(exact)
        into.s[span] = to_half(total) if abs(total) < OVERFLOWS_HALF else total


Q8_1 = Activations(
    "q8_1", Summed, ((np.int8, SPAN), (np.float32, 1), (np.float32, 1)), _quantise_q8_1, scheme="Q8_1"
)


class Superblocks(NamedTuple):
    """One record serves every K-quant, so that a layer's Q4_K and Q6_K projections share a preparation."""

    q: np.ndarray  # int8, one for each value
    d: np.ndarray  # float32, the scale of each 256 values
    sums: np.ndarray  # int16, of each 32 codes
    bias: np.ndarray  # int32, for each 16 codes: -32 * their sum
    pair_bias: np.ndarray  # int16, the same in two parts: of the first two codes in each four, and the rest


@inline
def _first_extreme(x: np.ndarray, start: int) -> np.float32:
    """The first value of the largest magnitude in a superblock."""
    above = below = splat(f32x16, 0)
    for part in unrolled(SUPERBLOCK // 16):
        values = load(f32x16, x, start + 16 * part)
        above, below = maximum(values, above), maximum(0 - values, below)
    highest, lowest = max_lanes(above), -max_lanes(below)
    if highest == -lowest:
        for i in range(start, start + SUPERBLOCK):
            if abs(x[i]) == highest:
                return x[i]
    return highest if highest > -lowest else lowest


@jit
def _quantise_q8_k(x: np.ndarray, into: Superblocks) -> None:
    for block in range(len(into.d)):
        extreme = _first_extreme(x, SUPERBLOCK * block)
        factor = np.float32(-127) / extreme if extreme != 0 else np.float32(0)
        into.d[block] = np.float32(1) / factor if extreme != 0 else np.float32(0)
        for span in range(8 * block, 8 * block + 8):
            total = 0
            for half in unrolled(2):
                run = 2 * span + half
                # Where the factor overflows, the low bits are zero, as they are in ggml.
                codes = convert(i8x16, bitcast(i32x16, load(f32x16, x, 16 * run) * factor + _ROUNDER))
                store(into.q, 16 * run, codes)
                front, back = halves(convert(i32x16, codes))
                left, right = halves(front + back)
                first_pairs, second_pairs = halves(left + right)
                first, second = sum_lanes(first_pairs), sum_lanes(second_pairs)
                into.pair_bias[2 * run], into.pair_bias[2 * run + 1] = -Q6_K_ZERO * first, -Q6_K_ZERO * second
                into.bias[run] = -Q6_K_ZERO * (first + second)
                total += first + second
            into.sums[span] = total


Q8_K = Activations(
    "q8_k",
    Superblocks,
    ((np.int8, SUPERBLOCK), (np.float32, 1), (np.int16, 8), (np.int32, 16), (np.int16, 32)),
    _quantise_q8_k,
    span=SUPERBLOCK,
    scheme="Q8_K",
)
