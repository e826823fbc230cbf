"""Tiles that are the file's blocks transposed, a 32-bit word at a time, so that a lane is a row.

What a block has at byte `b`, its tile has for every row at byte `rows * b`. Nothing grows, and a kernel
takes any field apart with the shifts and masks that one row would need.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bankml_kernels.cpu import InstructionSet
from bankml_kernels.jit import inline, jit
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
from bankml_kernels.tiles import packer
from bankml_kernels.walks import prefetch_span

EACH_BYTE = 0x01010101
u8x2, u32x4, u32x8 = Vec("u8", 2), Vec("u32", 4), Vec("u32", 8)


class Lanes(NamedTuple):
    """Views of two registers, with 32 bits for each of a tile's rows."""

    rows: int
    bits: Vec
    ints: Vec
    shorts: Vec
    floats: Vec


def lanes_of(isa: InstructionSet) -> Lanes:
    rows = 2 * isa.lanes
    return Lanes(rows, Vec("u32", rows), Vec("i32", rows), Vec("i16", 2 * rows), Vec("f32", rows))


def pack_transposed(
    nbytes: int, rows: int, lone_half: int | None = None, bit_plane: int | None = None
) -> Callable[[np.ndarray], np.ndarray]:
    """`lone_half` is the offset of an f16 that is no part of a word: the block's first bytes, or its last.

    `bit_plane` is that of a word with a bit for each weight. Bit `4 * g + b` moves to bit `g` of byte `b`.
    """
    first, words, bits = 2 * (lone_half == 0), nbytes // 4, Vec("u32", rows)
    half_at, plane_at = (-1 if offset is None else offset for offset in (lone_half, bit_plane))

    @jit
    def fill(blocks: np.ndarray, tiles: np.ndarray) -> None:
        for tile in range(len(tiles)):
            for at in range(0, blocks.shape[1], nbytes):
                target = tile * tiles.shape[1] + rows * at
                prefetch_span(blocks, target + tiles.shape[1], rows * nbytes)  # the next tile's rows
                for row in range(0, rows, 8):
                    for word in range(0, words, 4):
                        byte = first + 4 * min(word, words - 4)  # the last four may overlap
                        place = target + rows * byte + 4 * row
                        _transpose(blocks, tile * rows + row, at + byte, tiles, place, 4 * rows)
                    for i in unrolled(8 * (half_at >= 0)):
                        scale = load(u8x2, blocks, (tile * rows + row + i, at + half_at))
                        store(tiles, target + rows * half_at + 2 * (row + i), scale)
                if plane_at >= 0:
                    plane, spread = load(bits, tiles, target + rows * plane_at), splat(bits, 0)
                    for bit in unrolled(32):
                        spread |= move_bits(plane, bit, 8 * (bit % 4) + bit // 4, 1)
                    store(tiles, target + rows * plane_at, spread)

    return packer(fill, rows)


@inline
def _transpose(blocks: np.ndarray, row: int, byte: int, tiles: np.ndarray, place: int, apart: int) -> None:
    """Four words of eight rows."""
    pairs = scratch(u32x8, 4)
    for i in unrolled(4):
        both = concat(load(u32x4, blocks, (row + i, byte)), load(u32x4, blocks, (row + i + 4, byte)))
        store(pairs, (i, 0), both)
    even_front, even_back = interleave(load(u32x8, pairs, (0, 0)), load(u32x8, pairs, (2, 0)))
    odd_front, odd_back = interleave(load(u32x8, pairs, (1, 0)), load(u32x8, pairs, (3, 0)))
    columns = interleave(even_front, odd_front) + interleave(even_back, odd_back)
    for i in unrolled(4):
        store(tiles, place + apart * i, columns[i])


@inline
def move_bits(word: Vector, source: int, target: int, mask: int) -> Vector:
    """The bits of `mask << source`, at `mask << target`."""
    return word >> max(source - target, 0) << max(target - source, 0) & mask << target


def half_reader(isa: InstructionSet, offset: int, paired: bool) -> Callable[..., Vector]:
    """`read(weights, at, which)`: the f16 at a block's `offset`, or either of the pair in that word."""
    rows, bits, _, _, floats = lanes_of(isa)
    halves, half_bits = Vec("f16", rows), Vec("u16", rows)

    @inline
    def read(weights: np.ndarray, at: int, which: int) -> Vector:
        if paired:
            word = load(bits, weights, at + rows * offset)
            return convert(floats, bitcast(halves, convert(half_bits, word >> 16 * which)))
        return convert(floats, load(halves, weights, at + rows * offset))

    return read


def longest_run(isa: InstructionSet, code_bits: int) -> int:
    """How many groups of four products a partial sum can take. Without VNNI it is two 16-bit sums."""
    return 8 if isa.has_vnni or code_bits == 4 else 4


def run_adder(
    isa: InstructionSet, read_codes: Callable[..., Vector], groups: int, tokens: int
) -> Callable[..., None]:
    """Adds a run of groups, from group `first` of a block, to each token's row of `partials`.

    The first token's block starts at `q[start]`, and the others follow `apart` values on.
    """
    rows, _, ints, shorts, _ = lanes_of(isa)
    unsigned, signed, vnni = Vec("u8", 4 * rows), Vec("i8", 4 * rows), isa.has_vnni

    @inline
    def add_run(
        weights: np.ndarray, at: int, first: int, q: np.ndarray, start: int, apart: int, partials: np.ndarray
    ) -> None:
        for group in unrolled(groups):
            codes = bitcast(unsigned, read_codes(weights, at, first + group))
            for token in unrolled(tokens):
                values = load_repeated(signed, q, start + token * apart + 4 * (first + group), 4)
                if vnni:
                    total = dot_byte_quads(load(ints, partials, (token, 0)), codes, values)
                else:
                    total = bitcast(ints, load(shorts, partials, (token, 0)) + dot_byte_pairs(codes, values))
                store(partials, (token, 0), pin(total))

    return add_run
