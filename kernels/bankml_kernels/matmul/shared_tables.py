"""Q1_0 prompts on AVX2, by tables in memory whose entries have a lane for each of 16 tokens.

A nibble of a row then costs one load and one addition for all of them, and no shuffle. The tiles and the
bits are `lookup`'s, which also takes the tokens that are left over.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bankml_kernels.blocks import SCALE_BYTES, SPAN
from bankml_kernels.formats.q1_0 import Q1_0
from bankml_kernels.matmul.kernel import Kernel
from bankml_kernels.matmul.lookup import Tables, row_order
from bankml_kernels.matmul.schedule import prefetcher
from bankml_kernels.runtime.jit import inline, jit
from bankml_kernels.simd import (
    Vec,
    Vector,
    Vectors,
    bitcast,
    concat,
    convert,
    fma,
    interleave,
    load,
    load_repeated,
    scratch,
    splat,
    store,
    unrolled,
    vectors,
)
from bankml_kernels.simd.shapes import (
    f16x32,
    f32x16,
    f32x32,
    i16x16,
    i32x8,
    i32x16,
    u8x4,
    u8x32,
    u16x16,
    u32x32,
)

TOKENS, ROWS, SPANS = 16, 32, Q1_0.spans
_NIBBLES, _BLOCK_BYTES = Q1_0.block_weights // 4, ROWS * Q1_0.block_bytes
_ENTRIES, _INDEX_ROWS = 16 * _NIBBLES, 2 * SPANS
_STRIP_ROWS = 1024  # share a block's tables, which fill half of the level-1 cache

_ENTRY = Vec("u64", 4)  # an address can scale an index by 8, and no more
_prefetch_block = prefetcher(_BLOCK_BYTES)

# The row of each place that `_unpack` fills.
_PLACES = np.arange(ROWS)
_ROW_AT = np.array(row_order(ROWS))[_PLACES % 8 // 4 * 16 + _PLACES // 8 * 4 + _PLACES % 4]


@inline
def _build_tables(x: Tables, first: int, block: int, tables: np.ndarray, d: np.ndarray) -> None:
    """Tokens t and t + 8 share a 32-bit lane, so that widening their sums moves nothing across lanes."""
    quads, values, sums = scratch(i32x16, _NIBBLES), vectors(i16x16, 4), vectors(i16x16, 16)
    for token in range(TOKENS):
        for nibble in unrolled(_NIBBLES):
            store(quads, (nibble, token), load(u8x4, x.q, (first + token, SPAN * SPANS * block + 4 * nibble)))
        for span in unrolled(SPANS):
            d[span, token] = x.d[first + token, SPANS * block + span]
    for nibble in range(_NIBBLES):
        front, back = load(i32x8, quads, (nibble, 0)), load(i32x8, quads, (nibble, TOKENS // 2))
        for pair in unrolled(2):
            both = bitcast(i16x16, front >> 16 * pair & 0xFFFF | back >> 16 * pair << 16)
            values[2 * pair], values[2 * pair + 1] = both << 8 >> 8, both >> 8
        sums[0] = 0 - (values[0] + values[1] + values[2] + values[3])
        for bit in unrolled(4):
            for lower in unrolled(8):
                if lower < 1 << bit:
                    sums[(1 << bit) + lower] = sums[lower] + 2 * values[bit]
        for entry in unrolled(16):
            store(tables, (16 * nibble + entry, 0), sums[entry])


@inline
def _unpack(weights: np.ndarray, at: int, indices: np.ndarray) -> None:
    """For each span, a word a row of its low nibbles, and one of its high ones. Each is times four."""
    for span in unrolled(SPANS):
        start = at + ROWS * (SCALE_BYTES + 4 * span)
        first = interleave(load(u8x32, weights, start), load(u8x32, weights, start + ROWS))
        second = interleave(load(u8x32, weights, start + 2 * ROWS), load(u8x32, weights, start + 3 * ROWS))
        for half in unrolled(2):
            words = concat(*interleave(bitcast(u16x16, first[half]), bitcast(u16x16, second[half])))
            store(indices, (2 * span, 16 * half), (words & 0x0F0F) << 2)
            store(indices, (2 * span + 1, 16 * half), (words & 0xF0F0) >> 2)


@inline
def _row_sums(tables: np.ndarray, indices: np.ndarray, place: int, d: Vectors) -> Vector:
    unscaled = splat(f32x16, -0.0)
    for span in unrolled(SPANS):
        exact = splat(i16x16, 0)
        for high in unrolled(2):
            word = np.int64(indices[2 * span + high, place])
            for byte in unrolled(4):
                exact += load(i16x16, tables, 64 * (8 * span + 2 * byte + high) + (word >> 8 * byte & 255))
        pairs = bitcast(i32x8, exact)
        unscaled = fma(d[span], convert(f32x16, concat(pairs << 16, pairs & -65536)), unscaled)
    return unscaled


@inline
def _multiply_strip(
    weights: np.ndarray, start: int, tiles: int, x: Tables, first: int, out: np.ndarray
) -> None:
    tables, spans_d, d = scratch(_ENTRY, _ENTRIES), scratch(f32x16, SPANS), vectors(f32x16, SPANS)
    indices, scales, sums = scratch(u32x32, _INDEX_ROWS), scratch(f32x32, 1), scratch(f32x16, _STRIP_ROWS)
    stride = weights.shape[1]
    for row in range(ROWS * tiles):
        store(sums, (row, 0), splat(f32x16, 0))
    for block in range(stride // _BLOCK_BYTES):
        _build_tables(x, first, block, tables, spans_d)
        for span in unrolled(SPANS):
            d[span] = load(f32x16, spans_d, (span, 0))
        for tile in range(tiles):
            at = (start + tile) * stride + block * _BLOCK_BYTES
            _prefetch_block(weights, at + stride if tile + 1 < tiles else at - tile * stride + _BLOCK_BYTES)
            store(scales, 0, convert(f32x32, load(f16x32, weights, at)))
            _unpack(weights, at, indices)
            for place in range(ROWS):
                row = _ROW_AT[place]
                own, scale = TOKENS * (ROWS * tile + row), load_repeated(f32x16, scales, row, 4)
                store(sums, own, fma(scale, _row_sums(tables, indices, place, d), load(f32x16, sums, own)))
    for tile in range(tiles):
        for token in range(TOKENS):
            for row in unrolled(ROWS):
                out[first + token, ROWS * (start + tile) + row] = sums[ROWS * tile + row, token]


def _matmul(for_the_rest: Callable[..., None]) -> Callable[..., None]:
    @jit
    def matmul(weights: np.ndarray, x: Tables, out: np.ndarray) -> None:
        # For fewer than four tiles, building the tables costs more than they save.
        grouped = (len(out) - len(out) % TOKENS) * (len(weights) >= 4)
        for start in range(0, len(weights), _STRIP_ROWS // ROWS):
            for first in range(0, grouped, TOKENS):
                _multiply_strip(weights, start, min(_STRIP_ROWS // ROWS, len(weights) - start), x, first, out)
        for_the_rest(weights, Tables(x.tables[grouped:], x.d[grouped:], x.q[grouped:]), out[grouped:])

    return matmul


def with_shared_tables(lookup: Kernel) -> Kernel:
    """`lookup` is Q1_0's for AVX2."""
    assert lookup.matmul is not None
    return replace(lookup, matmul=_matmul(lookup.matmul), matmul_tiles=_STRIP_ROWS // ROWS // 2)
