"""Tiles of 4-, 5- and 6-bit codes in which a lane is a row, and which are read from first byte to last.

A block becomes its header of scales, as the file has it, and then its codes in the order of their weights:
a core's own prefetcher follows that far better than the files' scattered bit planes. Nothing grows. What
would be at byte `b` of one row's block is at byte `rows * b` for all the rows, in 32-bit words.

A group is four codes, one for each byte of a word. Most groups are the low bits of a word, and need only a
mask. The bits left above them, taken word after word, hold the other groups.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bankml_kernels.blocks import SPAN
from bankml_kernels.matmul.repack import packer
from bankml_kernels.matmul.schedule import prefetcher
from bankml_kernels.runtime.cpu import InstructionSet
from bankml_kernels.runtime.jit import inline, jit
from bankml_kernels.simd import (
    Vec,
    Vector,
    bitcast,
    concat,
    convert,
    dot_byte_pairs,
    dot_byte_quads,
    interleave,
    load,
    load_repeated,
    pin,
    scratch,
    splat,
    store,
    unrolled,
)

EACH_BYTE = 0x01010101
GROUPS = SPAN // 4
u8x2, u32x4, u32x8 = Vec("u8", 2), Vec("u32", 4), Vec("u32", 8)


class CodedFormat(NamedTuple):
    name: str
    weights: int
    nbytes: int
    bits: int
    has_mins: bool  # otherwise its codes are centred on half their range
    header_at: int = 0  # in the file's block

    @property
    def header_bytes(self) -> int:
        return self.nbytes - self.weights * self.bits // 8


class Lanes(NamedTuple):
    """Views of two registers, with 32 bits for each of a tile's rows."""

    rows: int
    words: Vec
    ints: Vec
    shorts: Vec
    floats: Vec


def lanes_of(isa: InstructionSet) -> Lanes:
    rows = 2 * isa.lanes
    return Lanes(rows, Vec("u32", rows), Vec("i32", rows), Vec("i16", 2 * rows), Vec("f32", rows))


@inline
def move_bits(word: Vector, source: int, target: int, count: int) -> Vector:
    """In each byte, `count` bits from bit `source` go to bit `target`, and the rest are cleared."""
    return (
        word >> max(source - target, 0) << max(target - source, 0) & ((1 << count) - 1 << target) * EACH_BYTE
    )


@inline
def _piece(bits: int, word: int, extra: int) -> tuple[int, int, int]:
    """What a word holds of an extra group: the first bit in the word, the first in the code, and how many."""
    spare = 8 - bits
    start = max(spare * word, bits * extra)
    count = min(spare * (word + 1), bits * (extra + 1)) - start
    return (bits + start - spare * word, start - bits * extra, count) if count > 0 else (0, 0, 0)


def _period(bits: int) -> tuple[int, int]:
    """The fewest groups that fill whole words, and how many words."""
    return 8 // math.gcd(8, bits), bits // math.gcd(8, bits)


def code_reader(format: CodedFormat, isa: InstructionSet) -> Callable[..., Vector]:
    """`read(weights, at, span, group)`: four codes a lane, from the block at byte `at`."""
    (rows, words, *_), bits, header_bytes = lanes_of(isa), format.bits, format.header_bytes
    period, filled = _period(bits)

    @inline
    def read(weights: np.ndarray, at: int, span: int, group: int) -> Vector:
        first = at + rows * (header_bytes + 4 * (bits * span + group // period * filled))
        if group % period < filled:
            return move_bits(load(words, weights, first + 4 * rows * (group % period)), 0, 0, bits)
        codes = splat(words, 0)
        for word in unrolled(filled):
            source, target, count = _piece(bits, word, group % period - filled)
            codes |= move_bits(load(words, weights, first + 4 * rows * word), source, target, count)
        return codes

    return read


def pack_transposed(
    format: CodedFormat, isa: InstructionSet, file_codes: Callable[..., Vector]
) -> Callable[[np.ndarray], np.ndarray]:
    """`file_codes(columns, span, group)` gives four codes a lane, from the words of the file's block."""
    (rows, words, *_), (_, weights, nbytes, bits, _, header_at) = lanes_of(isa), format
    header_bytes, count, (period, filled) = format.header_bytes, nbytes // 4, _period(bits)
    # An f16 that is no part of a word ends the header, and is the first or the last thing in the block.
    has_half, half_at = nbytes % 4 != 0, header_at + header_bytes - 2
    words_at, prefetch_rows = 2 * (has_half and half_at == 0), prefetcher(8 * nbytes)

    @inline
    def write_span(columns: np.ndarray, span: int, tiles: np.ndarray, at: int) -> None:
        for place in unrolled(bits):
            first, word = place // filled * period, place % filled
            packed = file_codes(columns, span, first + word)
            for extra in unrolled(period - filled):
                target, source, length = _piece(bits, word, extra)
                packed |= move_bits(file_codes(columns, span, first + filled + extra), source, target, length)
            store(tiles, at + rows * (header_bytes + 4 * (bits * span + place)), packed)

    @jit
    def fill(blocks: np.ndarray, tiles: np.ndarray) -> None:
        columns = scratch(words, count)
        for tile in range(len(tiles)):
            for at in range(0, blocks.shape[1], nbytes):
                target = tile * tiles.shape[1] + rows * at
                for row in range(0, rows, 8):
                    prefetch_rows(blocks, target + tiles.shape[1] + row * nbytes)  # the next tile
                    for word in range(0, count, 4):
                        first = min(word, count - 4)  # the last four may overlap
                        _transpose(blocks, tile * rows + row, at + words_at + 4 * first, columns, first, row)
                    for i in unrolled(8 * has_half):
                        half = load(u8x2, blocks, (tile * rows + row + i, at + half_at))
                        store(tiles, target + rows * (header_bytes - 2) + 2 * (row + i), half)
                for word in unrolled(header_bytes // 4):
                    store(tiles, target + 4 * rows * word, load(words, columns, (header_at // 4 + word, 0)))
                for span in range(weights // SPAN):
                    write_span(columns, span, tiles, target)

    return packer(fill, rows)


@inline
def _transpose(blocks: np.ndarray, row: int, byte: int, columns: np.ndarray, word: int, lane: int) -> None:
    """Four words of eight rows."""
    pairs = scratch(u32x8, 4)
    for i in unrolled(4):
        both = concat(load(u32x4, blocks, (row + i, byte)), load(u32x4, blocks, (row + i + 4, byte)))
        store(pairs, (i, 0), both)
    even_front, even_back = interleave(load(u32x8, pairs, (0, 0)), load(u32x8, pairs, (2, 0)))
    odd_front, odd_back = interleave(load(u32x8, pairs, (1, 0)), load(u32x8, pairs, (3, 0)))
    transposed = interleave(even_front, odd_front) + interleave(even_back, odd_back)
    for i in unrolled(4):
        store(columns, (word + i, lane), transposed[i])


def factor_reader(format: CodedFormat, isa: InstructionSet) -> Callable[..., Vector]:
    """`read(weights, at, which)`: as floats, the f16 that scales the codes, or with 1 that of the mins."""
    rows, words, _, _, floats = lanes_of(isa)
    halves, half_bits = Vec("f16", rows), Vec("u16", rows)
    has_mins, header_bytes = format.has_mins, format.header_bytes

    @inline
    def read(weights: np.ndarray, at: int, which: int) -> Vector:
        if has_mins:
            return convert(
                floats, bitcast(halves, convert(half_bits, load(words, weights, at) >> 16 * which))
            )
        return convert(floats, load(halves, weights, at + rows * (header_bytes - 2)))

    return read


def longest_run(format: CodedFormat, isa: InstructionSet) -> int:
    """How many groups a partial sum can take. Without VNNI it is two 16-bit sums."""
    return GROUPS if isa.has_vnni or format.bits == 4 else GROUPS // 2


def run_adder(
    isa: InstructionSet, read_codes: Callable[..., Vector], groups: int, tokens: int
) -> Callable[..., None]:
    """Adds the products of a span's `part`, which is that many groups, to each token's row of `partials`.

    The first token's block starts at `q[start]`, and the others follow `apart` values on.
    """
    rows, _, ints, shorts, _ = lanes_of(isa)
    unsigned, signed, vnni = Vec("u8", 4 * rows), Vec("i8", 4 * rows), isa.has_vnni

    @inline
    def add_run(
        weights: np.ndarray,
        at: int,
        span: int,
        part: int,
        q: np.ndarray,
        start: int,
        apart: int,
        partials: np.ndarray,
    ) -> None:
        for step in unrolled(groups):
            group = groups * part + step
            codes = bitcast(unsigned, read_codes(weights, at, span, group))
            for token in unrolled(tokens):
                values = load_repeated(signed, q, start + token * apart + SPAN * span + 4 * group, 4)
                if vnni:
                    total = dot_byte_quads(load(ints, partials, (token, 0)), codes, values)
                else:
                    total = bitcast(ints, load(shorts, partials, (token, 0)) + dot_byte_pairs(codes, values))
                store(partials, (token, 0), pin(total))

    return add_run
