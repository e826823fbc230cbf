"""BF16 by the CPU's own product of pairs. Activations are rounded to BF16, as ggml's are.

A tile holds each two columns as a word a row. An odd last column is padded with zeros.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bankml_kernels.activations import Activations
from bankml_kernels.formats.floats import BF16
from bankml_kernels.matmul.kernel import Kernel
from bankml_kernels.matmul.repack import packer
from bankml_kernels.matmul.schedule import grouped_matmul, prefetcher
from bankml_kernels.runtime.cpu import AVX512BF16
from bankml_kernels.runtime.jit import inline, jit
from bankml_kernels.simd import (
    Vec,
    convert,
    dot_bf16_pairs,
    load,
    load_repeated,
    select,
    store,
    unrolled,
    vectors,
)
from bankml_kernels.simd.shapes import u8x2, u8x4

SCHEME, ROWS = "BF16", AVX512BF16.rows
_PAIR_BYTES = 4 * ROWS
_STREAMS, _TOGETHER, _LANES = 4, 8, 16
_FLOATS, _WORDS = Vec("f32", ROWS), Vec("u32", ROWS)
_prefetch_pair = prefetcher(_PAIR_BYTES)


class Rounded(NamedTuple):
    values: np.ndarray  # uint16, the bits of BF16


def _rounder(lanes: int) -> Callable[..., None]:
    words, shorts = Vec("u32", lanes), Vec("u16", lanes)

    @inline
    def round_at(x: np.ndarray, at: int, into: np.ndarray) -> None:
        """Ties go to even. Rounding would carry a NaN's low bits into its sign."""
        bits = load(words, x, at)
        rounded = select(bits & 0x7FFFFFFF > 0x7F800000, bits | 1 << 22, bits + 0x7FFF + (bits >> 16 & 1))
        store(into, at, convert(shorts, rounded >> 16))

    return round_at


_round_many, _round_one = _rounder(_LANES), _rounder(1)


@jit
def _prepare(x: np.ndarray, into: Rounded) -> None:
    whole = len(x) - len(x) % _LANES
    for at in range(0, whole, _LANES):
        _round_many(x, at, into.values)
    for at in range(whole, len(x)):
        _round_one(x, at, into.values)


@jit
def _fill(blocks: np.ndarray, tiles: np.ndarray) -> None:
    whole = blocks.shape[1] - blocks.shape[1] % 4
    for tile in range(len(tiles)):
        for at in range(0, whole, 4):
            for row in unrolled(ROWS):
                store(tiles, (tile, ROWS * at + 4 * row), load(u8x4, blocks, (tile * ROWS + row, at)))
        for row in range(ROWS * (whole < blocks.shape[1])):
            store(tiles, (tile, ROWS * whole + 4 * row), load(u8x2, blocks, (tile * ROWS + row, whole)))


@jit
def _matvec(weights: np.ndarray, x: Rounded, out: np.ndarray) -> None:
    """There are always as many streams: the last tile is done again where too few are left."""
    cols, last = len(x.values), len(weights) - 1
    apart = last // _STREAMS + 1
    for first in range(apart):
        sums = vectors(_FLOATS, _STREAMS)
        for pair in range((cols + 1) // 2):
            if 2 * pair + 1 < cols:
                values = load_repeated(_WORDS, x.values, 2 * pair, 4)
            else:
                values = load_repeated(_WORDS, x.values, 2 * pair, 2)
            for stream in unrolled(_STREAMS):
                column = load(_WORDS, weights, (min(first + apart * stream, last), _PAIR_BYTES * pair))
                sums[stream] = dot_bf16_pairs(sums[stream], column, values)
        for stream in unrolled(_STREAMS):
            store(out, ROWS * min(first + apart * stream, last), sums[stream])


def _tile_product(tokens: int) -> Callable[..., None]:
    @inline
    def product(weights: np.ndarray, tile: int, x: Rounded, first: int, leads: bool, out: np.ndarray) -> None:
        cols, sums, start = x.values.shape[1], vectors(_FLOATS, tokens), tile * weights.shape[1]
        for pair in range(cols // 2):
            _prefetch_pair(weights, start + _PAIR_BYTES * pair + weights.shape[1])  # the next tile
            column = load(_WORDS, weights, start + _PAIR_BYTES * pair)
            for token in unrolled(tokens):
                values = load_repeated(_WORDS, x.values, (first + token) * cols + 2 * pair, 4)
                sums[token] = dot_bf16_pairs(sums[token], column, values)
        for token in unrolled(tokens):
            if cols % 2:
                column = load(_WORDS, weights, start + _PAIR_BYTES * (cols // 2))
                values = load_repeated(_WORDS, x.values, (first + token, cols - 1), 2)
                sums[token] = dot_bf16_pairs(sums[token], column, values)
            store(out, (first + token, ROWS * tile), sums[token])

    return product


PAIRED = Kernel(
    name=f"paired_{AVX512BF16.name}",
    format=BF16.name,
    matvec=_matvec,
    matmul=grouped_matmul(_tile_product, _TOGETHER),
    pack=packer(_fill, ROWS, lambda nbytes: nbytes + nbytes % 4),
    tile_rows=ROWS,
    activations=Activations("bf16", Rounded, ((np.uint16, 1),), _prepare, span=1, scheme=SCHEME),
    features=AVX512BF16.features,
    order="one sum a row, two columns at a time",
)
