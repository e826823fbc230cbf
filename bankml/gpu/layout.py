"""Weights and activations as the shaders read them. Both formats have 16 bytes of codes in a block."""

from functools import cache
from typing import NamedTuple

import numpy as np

from bankml_kernels.activations import Biased, biased
from bankml_kernels.blocks import SCALE_BYTES, SPAN
from bankml_kernels.formats.q1_0 import Q1_0
from bankml_kernels.formats.q2_0 import Q2_0
from bankml_kernels.formats.record import Coded

TILE_ROWS = 32
FORMATS = {format.name: format for format in (Q1_0, Q2_0)}
ACTIVATIONS = biased(1, SPAN)  # both formats' codes are one too high
EXACT_ACTIVATIONS = biased(1, SPAN, exact=True)


class Tiles(NamedTuple):
    codes: np.ndarray  # uint32 (tiles, blocks, TILE_ROWS, 4)
    scales: np.ndarray  # uint32 (tiles, pairs of blocks, TILE_ROWS): two f16s


def pack(blocks: np.ndarray, format: Coded) -> Tiles:
    """The last tile is padded with rows of zeros."""
    padded = np.pad(blocks, ((0, -len(blocks) % TILE_ROWS), (0, 0)))
    halves = np.ascontiguousarray(padded).view(np.uint16)
    halves = halves.reshape(len(padded) // TILE_ROWS, TILE_ROWS, -1, format.block_bytes // 2)
    scales = np.pad(halves[..., 0], ((0, 0), (0, 0), (0, halves.shape[2] % 2))).view(np.uint32)
    codes, spread = halves[..., SCALE_BYTES // 2 :].transpose(0, 2, 1, 3), _spread(format.bits)
    words = spread[codes[..., 0::2]] | spread[codes[..., 1::2]] << 4
    return Tiles(np.ascontiguousarray(words), np.ascontiguousarray(scales.transpose(0, 2, 1)))


@cache
def _spread(bits: int) -> np.ndarray:
    """For any 16 bits of codes, a word with code `4 * group + i` in byte `i`, at bit `bits * group`.

    One shift and one mask then give four neighbouring codes, ready for a packed dot product.
    """
    codes, table = np.arange(2**16, dtype=np.uint32), np.zeros(2**16, np.uint32)
    for place in range(16 // bits):
        table |= (codes >> bits * place & 2**bits - 1) << 8 * (place % 4) + bits * (place // 4)
    return table


def token_rows(x: Biased) -> np.ndarray:
    """uint8 (tokens, bytes): a copy, so the caller may reuse `x` while the device works."""
    return np.concatenate([array.view(np.uint8) for array in x], axis=1)
