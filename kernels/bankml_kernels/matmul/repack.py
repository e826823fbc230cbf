"""Repacking so that a vector lane is a row. A kernel then needs no horizontal sums, and one scale load serves
a whole tile. A tile holds, for each block in turn, its rows' scales and then its rows' codes, interleaved.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from bankml_kernels.blocks import SCALE_BYTES, SPAN
from bankml_kernels.formats.record import Coded
from bankml_kernels.runtime.jit import inline, jit
from bankml_kernels.runtime.memory import frozen, huge_empty
from bankml_kernels.simd import Vec, Vector, interleave, load, scratch, splat, store, unrolled
from bankml_kernels.simd.shapes import u8x2, u8x4, u8x16


def packer(
    fill: Callable[..., None], tile_rows: int, packed_bytes: Callable[[int], int] = int
) -> Callable[[np.ndarray], np.ndarray]:
    """`fill(blocks, tiles)` sees whole tiles only. The last is padded with rows of zeros.

    `packed_bytes` gives the room for a row in a tile, from its bytes in the file.
    """

    def pack(blocks: np.ndarray) -> np.ndarray:
        rows, row_bytes = blocks.shape
        whole, extra = divmod(rows, tile_rows)
        tiles = huge_empty((whole + bool(extra), tile_rows * packed_bytes(row_bytes)))
        fill(frozen(blocks[: rows - extra]), tiles[:whole])
        if extra:
            fill(frozen(np.pad(blocks[-extra:], ((0, tile_rows - extra), (0, 0)))), tiles[whole:])
        return tiles

    return pack


@jit
def drop_padding(padded: np.ndarray, out: np.ndarray) -> None:
    for token in range(len(out)):
        for row in range(out.shape[1]):
            out[token, row] = padded[token, row]


@cache
def pack_words(format: Coded, rows: int, spread: bool, flip: int = 0) -> Callable[[np.ndarray], np.ndarray]:
    return packer(word_filler(format, rows, spread, flip), rows)


@cache
def word_filler(format: Coded, rows: int, spread: bool, flip: int) -> Callable[..., None]:
    """Interleaves rows four bytes at a time, and xors each byte with `flip`.

    `spread` gives one and two bits Q4_0's shape: of each 32 values, word `w` has values 4w to 4w + 3 in its
    bytes' low nibbles, and those 16 further on in the high ones. The block's spans share each nibble.
    """
    nbytes, words = format.block_bytes, Vec("u32", rows)
    count, spread_word = nbytes // 4, _spreader(format, rows)

    @jit
    def fill(blocks: np.ndarray, tiles: np.ndarray) -> None:
        gathered = scratch(words, count)
        for tile in range(len(tiles)):
            for at in range(0, blocks.shape[1], nbytes):
                for row in range(rows):
                    source = tile * rows + row
                    store(tiles, (tile, rows * at + SCALE_BYTES * row), load(u8x2, blocks, (source, at)))
                    for word in unrolled(count):
                        store(
                            gathered, (word, row), load(u8x4, blocks, (source, at + SCALE_BYTES + 4 * word))
                        )
                for word in unrolled(count):
                    codes = spread_word(gathered, word) if spread else load(words, gathered, (word, 0))
                    store(tiles, (tile, rows * (at + SCALE_BYTES + 4 * word)), codes ^ flip * 0x01010101)

    return fill


def _spreader(format: Coded, rows: int) -> Callable[..., Vector]:
    bits, spans, words = format.bits, format.spans, Vec("u32", rows)
    four_codes, one_a_byte = (1 << 4 * bits) - 1, ((1 << bits) - 1) * 0x01010101

    @inline
    def spread_word(gathered: np.ndarray, word: int) -> Vector:
        result = splat(words, 0)
        for span in unrolled(spans):
            for nibble in unrolled(2):
                bit = bits * (SPAN * span + 16 * nibble + 4 * word)
                codes = load(words, gathered, (bit // 32, 0)) >> bit % 32 & four_codes
                codes |= codes << 2 * (8 - bits)
                result |= ((codes | codes << 8 - bits) & one_a_byte) << 4 * nibble + bits * span
        return result

    return spread_word


@cache
def pack_bytes(format: Coded, order: tuple[int, ...]) -> Callable[[np.ndarray], np.ndarray]:
    """Interleaves 16 bytes of codes a block, a byte at a time. Position `i` holds the row `order[i]`."""
    nbytes, rows, row_at = format.block_bytes, len(order), np.array(order)

    @jit
    def fill(blocks: np.ndarray, tiles: np.ndarray) -> None:
        square = scratch(u8x16, 32)
        for tile in range(len(tiles)):
            for at in range(0, blocks.shape[1], nbytes):
                for row in range(rows):
                    scale = load(u8x2, blocks, (tile * rows + row, at))
                    store(tiles, (tile, rows * at + SCALE_BYTES * row), scale)
                for first in range(0, rows, 16):
                    for i in unrolled(16):
                        codes = load(u8x16, blocks, (tile * rows + row_at[first + i], at + SCALE_BYTES))
                        store(square, (i, 0), codes)
                    _transpose(square)
                    for byte in unrolled(16):
                        index = tile, rows * (at + SCALE_BYTES + byte) + first
                        store(tiles, index, load(u8x16, square, (byte, 0)))

    return packer(fill, rows)


@inline
def _transpose(square: np.ndarray) -> None:
    """Of the first 16 rows, by four perfect shuffles to and from the other 16."""
    for shuffle in unrolled(4):
        source, target = 16 * (shuffle % 2), 16 * (1 - shuffle % 2)
        for i in unrolled(8):
            low, high = interleave(
                load(u8x16, square, (source + i, 0)), load(u8x16, square, (source + i + 8, 0))
            )
            store(square, (target + 2 * i, 0), low)
            store(square, (target + 2 * i + 1, 0), high)
