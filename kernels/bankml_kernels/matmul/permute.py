"""Q1_0 by AVX-512's word permutes, each of which looks up five or six weights' sum for 32 rows.

A word of 16 signs is fields of 5, 5 and 6. A permute ignores the bits above its index, so a field needs a
shift and no mask. Whole tables would be 16 bytes a value, too many for a prompt to keep in cache. So the
input gives base tables, a quarter of that, which are expanded in registers, once for a strip of tiles.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bankml_kernels.activations import Activations, quantise_span
from bankml_kernels.blocks import SCALE_BYTES, SPAN
from bankml_kernels.formats.q1_0 import Q1_0
from bankml_kernels.matmul.kernel import Kernel
from bankml_kernels.matmul.lookup import TOP_HALF
from bankml_kernels.matmul.repack import packer, word_filler
from bankml_kernels.matmul.schedule import prefetcher
from bankml_kernels.runtime.cpu import ANY_AVX512, LIKES_ONE_STREAM
from bankml_kernels.runtime.jit import inline, jit
from bankml_kernels.simd import (
    Vector,
    Vectors,
    bitcast,
    concat,
    convert,
    dot_byte_pairs,
    fma,
    load,
    load_repeated,
    lookup_words,
    pin,
    scratch,
    splat,
    store,
    unrolled,
    vectors,
)
from bankml_kernels.simd.records import row_of
from bankml_kernels.simd.shapes import f16x32, f32x32, i8x64, i16x32, i16x64, i32x16, u8x64, u16x32, u32x16

ROWS, LANES, SPANS = 64, 32, Q1_0.spans  # a tile is two registers wide
BLOCK_BYTES = ROWS * Q1_0.block_bytes
_SPAN_BYTES = BLOCK_BYTES // SPANS
# A word's base table: for each field 8 sums of its first three weights, then for each its next two values as
# bytes, then the last value doubled. What is repeated across a register is stored twice, to fill 32 bits.
_PAIRS_AT, _LAST_AT, _BASE = 24, 30, 32
_STRIP_TILES, _TOKENS_A_PASS = 4, 32


# For each entry of a table, twice its index's bits 3 and 4.
_DOUBLED_BITS = (2 * (np.arange(LANES)[:, None] >> np.array([3, 4]) & 1)).astype(np.uint8).ravel()


class BaseTables(NamedTuple):
    base: np.ndarray  # int16, two for each value
    d: np.ndarray  # float32, the scale of each 32 values, times TOP_HALF


def _base_terms() -> tuple[np.ndarray, np.ndarray]:
    """An entry sums `factors` times the values at `places`. From place 32 on, a value is its low byte."""
    places, factors = np.zeros((2, 6, _BASE), np.int16)
    for field, (start, bits) in enumerate([(0, 5), (5, 5), (10, 6)]):
        sums, pair, terms = slice(8 * field, 8 * field + 8), _PAIRS_AT + 2 * field, np.arange(bits)[:, None]
        places[:bits, sums], factors[:bits, sums] = start + terms, 2 * (np.arange(8) >> terms & 1) - 1
        places[:2, pair : pair + 2] = [SPAN + start + 3], [start + 4]
        factors[:2, pair : pair + 2] = [1], [256]
    places[0, _LAST_AT:], factors[0, _LAST_AT:] = 15, 2
    return places, factors


_PLACES, _FACTORS = _base_terms()


@jit
def _build_base_tables(x: np.ndarray, into: BaseTables) -> None:
    for span in range(len(into.d)):
        codes, scale = quantise_span(x, span)
        into.d[span], q = scale * TOP_HALF, convert(i16x32, codes)
        for word in unrolled(2):
            entries = splat(i16x32, 0)
            for term in unrolled(len(_PLACES)):
                values = lookup_words(concat(q, q & 255), load(u16x32, _PLACES, (term, 0)) + 16 * word)
                entries += values * load(i16x32, _FACTORS, (term, 0))
            store(into.base, _BASE * (2 * span + word), entries)


@inline
def _expand_tables(x: BaseTables, span: int, tables: np.ndarray) -> None:
    """Four registers for each of the span's words: the field of six bits takes two."""
    for word in unrolled(2):
        at = _BASE * (2 * span + word)
        for field in unrolled(3):
            pairs = load_repeated(i8x64, x.base, at + _PAIRS_AT + 2 * field, 4)
            first_three = load_repeated(i16x32, x.base, at + 8 * field, 16)
            table = pin(first_three + dot_byte_pairs(load(u8x64, _DOUBLED_BITS, 0), pairs))
            store(tables, (4 * word + field, 0), table)
        last = load_repeated(i16x32, x.base, at + _LAST_AT, 4)
        store(tables, (4 * word + 3, 0), pin(load(i16x32, tables, (4 * word + 2, 0)) + last))


@inline
def _word_sums(tables: np.ndarray, word: int, signs: Vector) -> Vector:
    first, second, third = (
        load(i16x32, tables, (4 * word, 0)),
        load(i16x32, tables, (4 * word + 1, 0)),
        load(i16x64, tables, (4 * word + 2, 0)),
    )
    return lookup_words(first, signs) + lookup_words(second, signs >> 5) + lookup_words(third, signs >> 10)


def _strip_product(tiles: int, prefetches: bool) -> Callable[..., None]:
    """Of one token and that many tiles. Each half of a tile is a register of words."""
    halves, prefetch_span, distance = (
        2 * tiles,
        prefetcher(_SPAN_BYTES),
        (6 if tiles > 1 else 4) * BLOCK_BYTES,
    )

    @inline
    def add_span(weights: np.ndarray, at: int, x: BaseTables, span: int, unscaled: Vectors) -> None:
        tables, d = scratch(i16x32, 8), load_repeated(f32x32, x.d, span, 4)
        _expand_tables(x, span, tables)
        for half in unrolled(halves):
            place, exact = at + half // 2 * weights.shape[1] + half % 2 * 4 * LANES, splat(i16x32, 0)
            for word in unrolled(2):
                exact += _word_sums(tables, word, load(u16x32, weights, place + 2 * LANES * word))
            pairs = bitcast(i32x16, exact)
            wide = convert(f32x32, concat(pairs << 16, pairs & -65536))
            unscaled[half] = pin(fma(d, wide, unscaled[half]))

    @inline
    def product(weights: np.ndarray, first: int, x: BaseTables, out: np.ndarray) -> None:
        unscaled, stride = vectors(f32x32, halves), weights.shape[1]
        for half in unrolled(halves):
            store(out, ROWS * first + LANES * half, splat(f32x32, 0))
        for block in range(stride // BLOCK_BYTES):
            at, ahead = first * stride + block * BLOCK_BYTES, block * BLOCK_BYTES + distance
            ahead += stride * (first + (tiles - 1) * (ahead >= stride))  # past a tile's end is the next strip
            for half in unrolled(halves):
                unscaled[half] = splat(f32x32, -0.0)
            for span in range(SPANS):
                for tile in unrolled(tiles * prefetches):
                    prefetch_span(weights, ahead + tile * stride + span * _SPAN_BYTES)
                add_span(weights, at + ROWS * (SCALE_BYTES + 4 * span), x, SPANS * block + span, unscaled)
            for half in unrolled(halves):
                scales = load(f16x32, weights, at + half // 2 * stride + half % 2 * LANES * SCALE_BYTES)
                row, part = ROWS * first + LANES * half, unscaled[half]
                store(out, row, fma(convert(f32x32, scales), part, load(f32x32, out, row)))

    return product


def _token_product(prefetches: bool, in_strips: bool = True) -> Callable[..., None]:
    by_strip, by_tile = _strip_product(_STRIP_TILES, prefetches), _strip_product(1, prefetches)

    @inline
    def product(weights: np.ndarray, first: int, x: BaseTables, out: np.ndarray) -> None:
        if in_strips and first + _STRIP_TILES <= len(weights):
            by_strip(weights, first, x, out)
        else:
            for tile in range(first, min(first + _STRIP_TILES, len(weights))):
                by_tile(weights, tile, x, out)

    return product


_from_memory, _from_cache = _token_product(True, not LIKES_ONE_STREAM), _token_product(False)


@jit
def _matvec(weights: np.ndarray, x: BaseTables, out: np.ndarray) -> None:
    for first in range(0, len(weights), _STRIP_TILES):
        _from_memory(weights, first, x, out)


@jit
def _matmul(weights: np.ndarray, x: BaseTables, out: np.ndarray) -> None:
    """Each token shifts the signs again: loading fields that were shifted beforehand costs as much."""
    for start in range(0, len(out), _TOKENS_A_PASS):
        for first in range(0, len(weights), _STRIP_TILES):
            _from_memory(weights, first, row_of(x, start), row_of(out, start))
            for token in range(start + 1, min(len(out), start + _TOKENS_A_PASS)):
                _from_cache(weights, first, row_of(x, token), row_of(out, token))


_interleave_spans = word_filler(Q1_0, ROWS, False, 0)


@jit
def _interleave_words(blocks: np.ndarray, tiles: np.ndarray) -> None:
    """Rows r and r + 16 share a 32-bit lane, so that widening their sums moves nothing across lanes."""
    for tile in range(len(tiles)):
        _interleave_spans(blocks[ROWS * tile : ROWS * (tile + 1)], tiles[tile : tile + 1])
        for block in range(0, tiles.shape[1], BLOCK_BYTES):
            for at in range(block + ROWS * SCALE_BYTES, block + BLOCK_BYTES, 128):
                front, back = load(u32x16, tiles, (tile, at)), load(u32x16, tiles, (tile, at + 64))
                store(tiles, (tile, at), front & 0xFFFF | back << 16)
                store(tiles, (tile, at + 64), front >> 16 | back & 0xFFFF0000)


PERMUTE = Kernel(
    name=f"permute_{ANY_AVX512.name}",
    format=Q1_0.name,
    matvec=_matvec,
    matmul=_matmul,
    pack=packer(_interleave_words, ROWS),
    tile_rows=ROWS,
    activations=Activations(
        "Q1_0 base tables", BaseTables, ((np.int16, 2 * _BASE), (np.float32, 1)), _build_base_tables
    ),
    features=ANY_AVX512.features,
    order="one sum a row, block by block",
)
