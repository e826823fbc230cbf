"""From a grid's codes to its entries. An entry is one word: a quad of codes in its low nibbles, and perhaps
one in its high ones.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bankml_kernels.formats.record import Coded
from bankml_kernels.matmul.dot import QUAD
from bankml_kernels.runtime.cpu import InstructionSet
from bankml_kernels.runtime.jit import inline
from bankml_kernels.simd import (
    Vec,
    Vector,
    Vectors,
    bitcast,
    concat,
    halves,
    interleave,
    load,
    lookup_words,
    select,
    unrolled,
    vectors,
)
from bankml_kernels.simd.registers import gather
from bankml_kernels.simd.shapes import i16x32, i16x64, u16x32, u16x64

_A_PERMUTE, _MOST_PERMUTED = 64, 1024  # entries. A longer grid is faster by scalar loads.


class GridLookup(NamedTuple):
    """`keep(places, pair, codes)` takes two 16-bit codes a row. `entry(places, code)` gives an entry."""

    keep: Callable[..., None]
    entry: Callable[..., Vector]
    places_a_pair: int


def grid_lookup(format: Coded, isa: InstructionSet) -> GridLookup:
    assert format.grid is not None
    quads = format.codes.span // QUAD
    nibbles = format.grid.reshape(-1, quads, QUAD) << 4 * np.arange(quads, dtype=np.uint8)[:, None]
    grid = np.ascontiguousarray(nibbles.sum(axis=1, dtype=np.uint8)).view(np.uint32).ravel()
    # An entry's high half must fit between the bits of its low one.
    shift, mask = (4, 0x0F0F) if quads == 1 else (2, 0x3333)
    can_permute = "avx512bw" in isa.features and not (grid & ~np.uint32(mask * 0x10001)).any()
    return _permuted(grid, shift, mask) if can_permute and len(grid) <= _MOST_PERMUTED else _gathered(grid)


def _gathered(grid: np.ndarray) -> GridLookup:
    @inline
    def keep(places: Vectors, pair: int, codes: Vector) -> None:
        places[pair] = codes

    @inline
    def entry(places: Vectors, code: int) -> Vector:
        return gather(grid, places, code // 2, code % 2)

    return GridLookup(keep, entry, 1)


def _permuted(grid: np.ndarray, shift: int, mask: int) -> GridLookup:
    """A word permute looks in each part of the grid, and the codes' high bits choose among the results."""
    table, words = (grid | grid >> 16 - shift).astype(np.uint16), Vec("u32", 32)
    parts = len(grid) // _A_PERMUTE
    levels = parts.bit_length() - 1

    @inline
    def look_up(codes: Vector) -> Vector:
        found = vectors(i16x32, parts)
        for part in unrolled(parts):
            found[part] = lookup_words(load(i16x64, table, _A_PERMUTE * part), codes)
        for level in unrolled(levels):
            for part in unrolled(parts // 2):
                if part < parts >> level + 1:
                    chooser = bitcast(i16x32, codes << 9 - level)
                    found[part] = select(chooser, found[2 * part + 1], found[2 * part])
        return bitcast(u16x32, found[0])

    @inline
    def keep(places: Vectors, pair: int, codes: Vector) -> None:
        front, back = halves(bitcast(u16x64, codes))
        folded = concat(look_up(front), look_up(back))
        first, second = interleave(folded & mask, folded >> shift & mask)
        places[2 * pair], places[2 * pair + 1] = bitcast(words, first), bitcast(words, second)

    @inline
    def entry(places: Vectors, code: int) -> Vector:
        return places[code]

    return GridLookup(keep, entry, 2)
