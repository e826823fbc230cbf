"""A record's tile: each field at its own width, in the order of reading, with a lane for each row.

For one row, a block is its floats, and then 32-bit words of scales and mins, of a grid's signs, and of codes.
What would be at byte `b` of that is at byte `rows * b` for all the rows. So a tile is read from first byte to
last, which a core's prefetcher follows far better than a file's scattered bit planes.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from bankml_kernels.formats.record import Coded, Field
from bankml_kernels.matmul.dot import QUAD

TRITS = 5  # in a byte


class Piece(NamedTuple):
    """In each byte of a word, `length` bits from bit `source` are a number's from bit `target`."""

    word: int
    source: int
    target: int
    length: int


@dataclass(frozen=True)
class Quads:
    """`count` numbers from byte `at`. Each four take the same bits of the four bytes of a word.

    Most are whole in one word, and need only a shift and a mask. The bits left over hold the others.
    """

    at: int
    bits: int
    count: int

    @property
    def end(self) -> int:
        return self.at + 4 * -(-self.bits * -(-self.count // QUAD) // 8)

    def period(self) -> list[list[Piece]]:
        """The pieces of each of the fewest quads that fill whole words."""
        bits, quads = self.bits, min(8 // math.gcd(8, self.bits), -(-self.count // QUAD))
        words, (whole, spare) = -(-bits * quads // 8), divmod(8, bits)
        pieces = [[Piece(i // whole, bits * (i % whole), 0, bits)] for i in range(min(quads, words * whole))]
        for extra in range(quads - len(pieces)):
            starts = [max(spare * word, bits * extra) for word in range(words)]
            counts = [min(spare * (word + 1), bits * (extra + 1)) - starts[word] for word in range(words)]
            pieces.append([
                Piece(word, 8 - spare * (word + 1) + start, start - bits * extra, count)
                for word, (start, count) in enumerate(zip(starts, counts, strict=True))
                if count > 0
            ])  # fmt: skip
        return pieces

    def places(self) -> np.ndarray:
        """(count, bits): where each bit is in a row's block."""
        places, period = np.zeros((self.count, self.bits), int), self.period() if self.bits else [[]]
        for number in range(self.count):
            cycle, quad = divmod(number // QUAD, len(period))
            for word, source, target, count in period[quad]:
                byte = self.at + 4 * (cycle * len(period) * self.bits // 8 + word) + number % QUAD
                places[number, target : target + count] = 8 * byte + source + np.arange(count)
        return places


@dataclass(frozen=True)
class Planes:
    format: Coded
    levels: tuple[int, ...]  # of the codes as they are here
    dmin_at: int
    scales: Quads  # and then the mins
    signs_at: int
    codes: Quads
    tops: Quads  # the bits of a grid's codes above the lowest eight
    nbytes: int


def is_recoded(format: Coded) -> bool:
    """Base 3 goes in the weights' order, and a table too long for shuffles is looked up when packing."""
    steps = np.diff(format.levels)
    return format.is_base_3 or (len(format.levels) > 64 and bool((steps != 1).any()))


@cache
def planes_of(format: Coded) -> Planes:
    count, levels, bits = format.count(format.codes), format.levels, format.codes.bits
    if format.is_base_3:
        count, bits = QUAD * -(-count // (QUAD * TRITS)), 8
    elif is_recoded(format):
        lowest = -128 if min(levels) < 0 else 0
        levels, bits = tuple(range(lowest, lowest + 256)), 8
    dmin_at = format.count(format.d) * format.d.bits // 8
    numbers = format.count(format.scales) + format.count(format.mins)
    scales = Quads(dmin_at + 2 * format.has_mins, format.scales.bits, numbers)
    tops = Quads(scales.end + 4 * -(-format.count(format.signs) // 32), max(0, bits - 8), count)
    codes = Quads(tops.end, min(bits, 8), count)
    return Planes(format, levels, dmin_at, scales, scales.end, codes, tops, codes.end)


def sign_places(planes: Planes) -> np.ndarray:
    """One shift brings eight weights' signs to the top bits of a word's nibbles, over their codes."""
    i = np.arange(planes.format.count(planes.format.signs))
    places = i // 32 * 32 + i % 4 * 8 + i // 4 % 2 * 4 + i // 8 % 4 if planes.format.signs.span == 1 else i
    return 8 * planes.signs_at + places[:, None]


def field_places(planes: Planes) -> list[tuple[Field, np.ndarray]]:
    """Where each field's bits go in a row's block, as (count, bits). The codes come last."""
    format, numbers = planes.format, planes.scales.places()
    scales = format.count(format.scales)
    return [
        (format.d, np.arange(8 * planes.dmin_at).reshape(-1, format.d.bits)),
        (format.dmin, np.arange(8 * planes.dmin_at, 8 * planes.scales.at)),
        (format.scales, numbers[:scales]),
        (format.mins, numbers[scales:]),
        (format.signs, sign_places(planes)),
        (format.codes, np.hstack([planes.codes.places(), planes.tops.places()])),
    ]
