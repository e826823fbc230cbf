"""What a format's bits mean, found by trying them on its dequantiser. No format is named here."""

from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

import ml_dtypes
import numpy as np

from bankml.errors import BankmlError
from bankml.gguf import Format, dequantise

_FLOAT_TYPES = np.float16, ml_dtypes.bfloat16, np.float32, ml_dtypes.float8_e8m0fnu, ml_dtypes.float8_e4m3fn
_PROBES = 8  # random blocks: in any one of them, a zero code or scale hides what some bits do
_SWEEPS = 2
_PLAIN_FACTOR = 2.0**-6


@dataclass(frozen=True, eq=False)
class Factors:
    """The floats in a block that its weights are proportional to. In a float format, that is the weight."""

    bits: np.ndarray  # (factors, bits in each): where in the block they are, the lowest first
    dtype: Any
    signed: bool = True
    has_mins: bool = False  # the second of two scales an offset, which is added to the first's product

    def __len__(self) -> int:
        return len(self.bits)

    def read(self, blocks: np.ndarray) -> np.ndarray:
        """(blocks, factors), of `dtype`."""
        bytes_at, shifts = np.divmod(self.bits.ravel(), 8)
        bits = blocks[:, bytes_at] >> shifts.astype(np.uint8) & 1
        return np.ascontiguousarray(np.packbits(bits, axis=1, bitorder="little")).view(self.dtype)

    def written(self, blocks: np.ndarray, values: Any) -> np.ndarray:
        """A copy of uint8 (blocks, bytes a block) with the factors nearest to `values`."""
        values = np.broadcast_to(values if self.signed else np.abs(values), (len(blocks), len(self)))
        if not self._has_zero:
            values = np.maximum(values, float(ml_dtypes.finfo(self.dtype).smallest_normal))
        source, result = np.ascontiguousarray(values, self.dtype).view(np.uint8), blocks.copy()
        if self._are_whole_bytes:
            result[:, self.bits.ravel()[::8] // 8] = source
            return result
        for index, place in enumerate(self.bits.ravel().tolist()):
            (byte, shift), bit = divmod(place, 8), source[:, index // 8] >> index % 8 & 1
            result[:, byte] = result[:, byte] & (0xFF ^ 1 << shift) | bit << shift
        return result

    @property
    def _has_zero(self) -> bool:
        return bool(np.zeros(1).astype(self.dtype) == 0)

    @property
    def _are_whole_bytes(self) -> bool:
        return bool((self.bits.reshape(-1, 8) % 8 == np.arange(8)).all())


@cache
def factors_of(format: Format) -> Factors:
    """They are the bits that move the most weights, read as whichever type of float the weights follow."""
    reach, probes = _reach(format), _probes(format)
    counts = reach.sum(axis=1)
    widest = np.flatnonzero(counts > counts.max() / 2)
    whole_bytes = (8 * np.unique(widest // 8)[:, None] + np.arange(8)).ravel()  # a sign bit may be unused
    for places, dtype in product((widest, whole_bytes), _FLOAT_TYPES):
        width = 8 * np.dtype(dtype).itemsize
        if len(places) % width:
            continue
        bits = places.reshape(-1, width)
        if _weights_follow(format, Factors(bits, dtype), probes, [2, 2.0**-5, 64]):
            signed = _weights_follow(format, Factors(bits, dtype), probes, [-1])
            has_mins = len(bits) == 2 and bool((reach[bits[0]].any(0) & reach[bits[1]].any(0)).any())
            return Factors(bits, dtype, signed, has_mins)
    raise BankmlError(f"cannot check {format.name} kernels: its scales are of no known type of float")


@cache
def extreme_blocks(format: Format) -> np.ndarray:
    """uint8 (a few, bytes a block): no bits set, all set, and from each the largest and the least weights.

    Where sub-block scales have a sign, that gives either end of them with either end of the codes.
    """
    starts = np.repeat(np.array([[0x00], [0xFF]], np.uint8), format.block_bytes, axis=1)
    starts = factors_of(format).written(starts, _PLAIN_FACTOR)
    climbed = [_climb(format, start, direction) for start in starts for direction in (1, -1)]
    blocks = np.unique([*starts, *climbed], axis=0)
    blocks.flags.writeable = False
    return blocks


def _probes(format: Format) -> np.ndarray:
    blocks = np.random.default_rng(0).integers(0, 256, (4 * _PROBES, format.block_bytes), np.uint8)
    return blocks[np.isfinite(dequantise(blocks, format.name)).all(axis=1)][:_PROBES]


@cache
def _reach(format: Format) -> np.ndarray:
    """bool (bits, weights): whether flipping that bit of a block can move that weight."""
    flips = np.packbits(np.eye(8 * format.block_bytes, dtype=bool), axis=1, bitorder="little")
    reach = np.zeros((len(flips), format.block_weights), bool)
    for probe in _probes(format):
        reach |= dequantise(probe ^ flips, format.name) != dequantise(probe[None], format.name)
    return reach


def _weights_follow(format: Format, factors: Factors, blocks: np.ndarray, values: list[float]) -> bool:
    at_one, *others = (dequantise(factors.written(blocks, value), format.name) for value in [1.0, *values])
    with np.errstate(all="ignore"):
        follow = all(np.array_equal(a, value * at_one) for a, value in zip(others, values, strict=True))
    return follow and bool(at_one.any() and np.isfinite(at_one).all())


def _climb(format: Format, block: np.ndarray, direction: int) -> np.ndarray:
    """Gives each byte in turn the value that takes the sum of the weights furthest in `direction`."""
    factors, block = factors_of(format), block.copy()
    for places, reach in _independent_bytes(format) * _SWEEPS:
        tried = np.tile(block, (257, 1))  # the first stays as it is, and wins a tie
        tried[1:, places] = np.arange(256)[:, None]
        tried = factors.written(tried, _PLAIN_FACTOR)
        sums = np.einsum("tw,bw->tb", dequantise(tried, format.name), reach)
        block[places] = tried[(direction * sums).argmax(axis=0), places]
    return block


@cache
def _independent_bytes(format: Format) -> list[tuple[list[int], np.ndarray]]:
    """Sets of bytes that share no weight, so can be tried at once, with their reach. Scales come first."""
    reach = _reach(format).copy()
    reach[factors_of(format).bits.ravel()] = False
    reach = reach.reshape(format.block_bytes, 8, -1).any(axis=1)
    sets: list[list[int]] = []
    for byte in np.argsort(-reach.sum(axis=1), kind="stable")[: reach.any(axis=1).sum()]:
        if free := next((places for places in sets if not (reach[places] & reach[byte]).any()), None):
            free.append(byte)
        else:
            sets.append([byte])
    return [(places, reach[places].astype(np.float32)) for places in sets]
