"""What a format is. Kernels, the dequantiser, conformance cases and synthetic weights all follow from this:

weight = d * scale * levels[code] - dmin * min
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bankml_kernels.blocks import SPAN
from bankml_kernels.runtime.jit import inline

SUPERBLOCK = 256
SIGN = 8  # what a grid's sign bit adds to a code


class Field(NamedTuple):
    """Unsigned numbers in a block, each for `span` weights in a row. One stands for `step * it + offset`.

    `read(block, index)` gets one from a block's bytes. It is plain arithmetic on those, so that Numba can run
    it on one block, and NumPy on many.
    """

    bits: int
    span: int
    read: Callable[..., int]
    step: int = 1
    offset: int = 0


@inline
def _nothing(block: np.ndarray, _: int) -> int:
    return 0


ZERO = Field(0, 1 << 30, _nothing)
ONE = ZERO._replace(offset=1)


@inline
def bits_at(block: np.ndarray, at: int, first: int, count: int) -> int:
    """`count` bits that lie in at most two bytes, from bit `first` after byte `at`."""
    both = block[at + (first >> 3)] | block[at + (first + count - 1 >> 3)] << 8
    return both >> (first & 7) & (1 << count) - 1


def packed(at: int, bits: int, span: int = 1, step: int = 1, offset: int = 0) -> Field:
    """Numbers that lie end to end from byte `at`, with their low bits first."""

    @inline
    def read(block: np.ndarray, index: int) -> int:
        return bits_at(block, at, bits * index, bits)

    return Field(bits, span, read, step, offset)


def joined(low: Field, high: Field, offset: int = 0) -> Field:
    """Numbers whose low and high bits are stored apart, as in ggml's `qs` and `qh`."""
    read_low, read_high, shift = low.read, high.read, low.bits

    @inline
    def read(block: np.ndarray, index: int) -> int:
        return read_low(block, index) | read_high(block, index) << shift

    return Field(low.bits + high.bits, low.span, read, offset=offset)


def sign_flipped(field: Field) -> Field:
    """With the top bit inverted. That negates a float, and makes a signed integer count from its lowest."""
    read_stored, top = field.read, 1 << field.bits - 1

    @inline
    def read(block: np.ndarray, index: int) -> int:
        return read_stored(block, index) ^ top

    return field._replace(read=read)


@dataclass(frozen=True, eq=False)
class Record:
    name: str
    type_id: int  # ggml's
    block_weights: int
    block_bytes: int


@dataclass(frozen=True, eq=False)
class Plain(Record):
    """Each weight is a float, of the type that NumPy or ml_dtypes names `dtype`."""

    dtype: str


@dataclass(frozen=True, eq=False, kw_only=True)
class Coded(Record):
    levels: tuple[int, ...]
    codes: Field
    d: Field  # the bits of a float of `d_type`, which counts in `d_unit`s
    scales: Field = ONE
    mins: Field = ONE
    dmin: Field = ZERO  # the bits of an f16
    d_type: str = "float16"
    d_unit: float = 1.0
    # With a grid, a code picks a row of it, which holds the codes of 4 or 8 weights but for their signs.
    grid: np.ndarray | None = None
    signs: Field = ZERO
    activations: str = "Q8_0"  # ggml's type for the input

    @property
    def bits(self) -> int:
        return self.codes.bits

    @property
    def spans(self) -> int:
        return self.block_weights // SPAN

    @property
    def step(self) -> int:
        """Evenly spaced levels are `step * code - zero`."""
        return self.levels[1] - self.levels[0]

    @property
    def zero(self) -> int:
        return -self.levels[0]

    @property
    def has_mins(self) -> bool:
        return bool(self.dmin.bits)

    @property
    def is_base_3(self) -> bool:
        """Three levels, in under two bits each."""
        return len(self.levels) == 3 and 4 * self.block_bytes < self.block_weights

    def count(self, field: Field) -> int:
        return self.block_weights // field.span

    def values(self, field: Field, blocks: np.ndarray) -> np.ndarray:
        """The stored numbers, as (blocks, count), from uint8 (blocks, bytes a block)."""
        by_byte = blocks.T.astype(np.int32, order="C")
        values = np.empty((self.count(field), len(blocks)), np.uint16)
        for index in range(len(values)):
            values[index] = field.read(by_byte, index)
        return values.T

    def probed(self, field: Field) -> np.ndarray:
        """The `values` of a block for each bit, with that bit alone set, and then of a block of zeros."""
        size = 8 * self.block_bytes
        return self.values(field, np.packbits(np.eye(size + 1, size, dtype=bool), axis=1, bitorder="little"))

    def bit_map(self, field: Field) -> tuple[np.ndarray, np.ndarray]:
        """A field's bits are exclusive ors of a block's, unless it is base 3.

        Gives bool (count, bits, bits a block) for which those are, and (count, bits) for a block of zeros.
        """
        bits = self.probed(field).T[:, None] >> np.arange(field.bits, dtype=np.uint16)[:, None] & 1
        return bits[..., :-1] != bits[..., -1:], bits[..., -1] != 0


def centred(bits: int) -> tuple[int, ...]:
    return tuple(range(-(1 << bits - 1), 1 << bits - 1))


def unsigned(bits: int) -> tuple[int, ...]:
    return tuple(range(1 << bits))


@inline
def nibble(block: np.ndarray, at: int, i: int, run: int = 32) -> int:
    """Of each `run` numbers from byte `at`, the first half are low nibbles, and the second half high ones."""
    half = run // 2
    return block[at + half * (i // run) + i % half] >> 4 * (i // half % 2) & 15


def nibbles(at: int) -> Field:
    """A `nibble` for each weight, in runs of 32."""

    @inline
    def read(block: np.ndarray, i: int) -> int:
        return nibble(block, at, i)

    return Field(4, 1, read)


@inline
def bit_pair(block: np.ndarray, at: int, i: int) -> int:
    """Each 128 numbers from byte `at` take 32 bytes: the first 32 their lowest two bits, and so on."""
    return block[at + 32 * (i // 128) + i % 32] >> 2 * (i // 32 % 4) & 3


def bit_pairs(at: int) -> Field:
    """A `bit_pair` for each weight."""

    @inline
    def read(block: np.ndarray, i: int) -> int:
        return bit_pair(block, at, i)

    return Field(2, 1, read)
