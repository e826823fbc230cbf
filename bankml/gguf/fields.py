"""Reads and writes one of a record's fields in many blocks at once."""

from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Any

import numpy as np

from bankml_kernels.formats.record import Coded, Field


@dataclass(frozen=True)
class Bits:
    """Where a field's numbers lie. Each run is (number, its first bit, byte, that byte's first bit, mask)."""

    runs: tuple[tuple[int, int, int, int, int], ...]
    flipped: tuple[int, ...]  # for each number, the bits that are stored inverted

    def __len__(self) -> int:
        return len(self.flipped)

    def read(self, blocks: np.ndarray) -> np.ndarray:
        """uint16 (blocks, numbers) from uint8 (blocks, bytes a block)."""
        numbers = np.tile(np.array(self.flipped, np.uint16), (len(blocks), 1))
        for number, first, byte, shift, mask in self.runs:
            numbers[:, number] ^= (blocks[:, byte] >> shift & mask).astype(np.uint16) << first
        return numbers

    def write(self, blocks: np.ndarray, numbers: Any) -> None:
        stored = np.asarray(numbers, np.uint16) ^ np.array(self.flipped, np.uint16)
        for number, first, byte, shift, mask in self.runs:
            part = (stored[..., number] >> first & mask) << shift
            blocks[:, byte] = part if mask == 0xFF else blocks[:, byte] & (0xFF ^ mask << shift) | part


@cache
def bits_of(record: Coded, field: Field) -> Bits:
    """For any field whose every bit is one of the block's: all but base 3 codes and a grid's signs."""
    sources, flipped = record.bit_map(field)
    if (sources.sum(axis=2) != 1).any():
        raise ValueError(f"this field of {record.name} is not stored bit for bit")
    runs = []
    for number, places in enumerate(sources.argmax(axis=2).tolist()):
        for (byte, offset), run in groupby(enumerate(places), lambda bit: (bit[1] // 8, bit[1] - bit[0])):
            (first, _), *others = run
            runs.append((number, first, byte, (first + offset) % 8, (2 << len(others)) - 1))
    return Bits(tuple(runs), tuple((flipped @ (1 << np.arange(field.bits))).tolist()))


def levels_by_code(record: Coded) -> np.ndarray:
    """(codes, weights a code), with no sign bit set."""
    levels = np.array(record.levels)
    return levels[:, None] if record.grid is None else levels[record.grid]
