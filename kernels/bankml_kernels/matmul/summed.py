"""ggml's Q8_1 and Q8_K activations. They carry sums of their values, for weights that have an offset."""

from functools import cache
from typing import NamedTuple

import numpy as np

from bankml_kernels.activations import OVERFLOWS_HALF, Activations, quantise_span, to_half
from bankml_kernels.blocks import SPAN
from bankml_kernels.formats.record import SUPERBLOCK
from bankml_kernels.runtime.jit import inline, jit
from bankml_kernels.simd import (
    Vec,
    absolute,
    bitcast,
    concat,
    convert,
    halves,
    interleave,
    load,
    max_lanes,
    maximum,
    splat,
    store,
    sum_lanes,
    unrolled,
)
from bankml_kernels.simd.shapes import f32x16, f32x32, i8x32, i16x16, i32x8, i32x32

# Adding it rounds to a whole number, ties to even, and leaves that number in the float's low bits.
_ROUNDER = np.float32(3 << 22)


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


class Centred(NamedTuple):
    q: np.ndarray  # int8, one for each value
    d: np.ndarray  # float32, the scale of each 32 values, or of each 256 in Q8_K
    sums: np.ndarray  # int16, of each group of codes
    bias: np.ndarray  # int32, for each run of codes: -zero * their sum
    # The codes again, for levels that would saturate AVX2's byte products:
    high: np.ndarray  # int8, from -8 to 8
    low: np.ndarray  # int8: a code is 16 * high + low
    wide: np.ndarray  # int16, of each four the first, third, second and fourth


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


@inline
def _quantise_q8_k(x: np.ndarray, block: int, q: np.ndarray) -> np.float32:
    extreme = _first_extreme(x, SUPERBLOCK * block)
    factor = np.float32(-127) / extreme if extreme != 0 else np.float32(0)
    for i in range(SUPERBLOCK * block, SUPERBLOCK * (block + 1), SPAN):
        # Where the factor overflows, the low bits are zero, as they are in ggml.
        store(q, i, convert(i8x32, bitcast(i32x32, load(f32x32, x, i) * factor + _ROUNDER)))
    return np.float32(1) / factor if extreme != 0 else np.float32(0)


@inline
def _quantise_q8_0(x: np.ndarray, span: int, q: np.ndarray) -> np.float32:
    codes, scale = quantise_span(x, span)
    store(q, SPAN * span, convert(i8x32, codes))
    return scale


@cache
def centred(
    scheme: str, group: int = SPAN, zero: int = 0, run: int = SPAN, in_pairs: bool = False, wide: bool = False
) -> Activations:
    """Q8_0 or Q8_K, with the sums that mins meet, and the bias for codes that are `zero` above their levels.

    `in_pairs` splits a bias into two 16-bit parts: for the first two values of each quad, and for the others.
    """
    span, quantise = (SUPERBLOCK, _quantise_q8_k) if scheme == "Q8_K" else (SPAN, _quantise_q8_0)
    groups, group_bytes, group_shorts = span // group, Vec("i8", group), Vec("i16", group)
    runs, run_bytes, run_ints = span // run if zero else 0, Vec("i8", run), Vec("i32", run)
    shifts = np.resize(np.array([0, 0, 16, 16], np.int32) * in_pairs, run)
    borrow = 0x8000 * in_pairs  # a negative low part takes one from the high part, and this gives it back

    @jit
    def prepare(x: np.ndarray, into: Centred) -> None:
        for block in range(len(into.d)):
            into.d[block] = quantise(x, block, into.q)
            for i in range(groups * block, groups * (block + 1)):
                into.sums[i] = sum_lanes(convert(group_shorts, load(group_bytes, into.q, group * i)))
            for i in range(span * block, span * (block + wide), SPAN):
                codes = load(i8x32, into.q, i)
                store(into.high, i, (codes >> 4) + (codes >> 3 & 1))
                store(into.low, i, codes << 4 >> 4)
                pairs = load(i16x16, into.q, i)
                evens, odds = bitcast(i32x8, pairs << 8 >> 8), bitcast(i32x8, pairs >> 8)
                for half in unrolled(2):
                    store(
                        into.wide, i + 16 * half, concat(*interleave(halves(evens)[half], halves(odds)[half]))
                    )
            for i in range(runs * block, runs * (block + 1)):
                q = convert(run_ints, load(run_bytes, into.q, run * i))
                into.bias[i] = -zero * sum_lanes(q << load(run_ints, shifts, 0)) + borrow ^ borrow

    again = span if wide else 1
    fields = (np.int8, span), (np.float32, 1), (np.int16, groups), (np.int32, runs or 1)
    more = (np.int8, again), (np.int8, again), (np.int16, again)
    return Activations(scheme.lower(), Centred, fields + more, prepare, span, scheme=scheme)


Q8_K = centred("Q8_K")
