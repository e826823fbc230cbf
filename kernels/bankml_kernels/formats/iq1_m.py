"""IQ1_M: IQ1_S's grid, with a sign for each 8 weights and a scale for each 16. Its f16 lies among those."""

from dataclasses import replace

import numpy as np

from bankml_kernels.formats.iq1_s import IQ1_S
from bankml_kernels.formats.record import Field, bits_at
from bankml_kernels.runtime.jit import inline


@inline
def _code(block: np.ndarray, eight: int) -> int:
    return block[eight] | bits_at(block, 32, 4 * eight, 3) << 8


@inline
def _sign(block: np.ndarray, eight: int) -> int:
    return bits_at(block, 32, 4 * eight + 3, 1)


@inline
def _scale(block: np.ndarray, group: int) -> int:
    return bits_at(block, 48 + 2 * (group // 4), 3 * (group % 4), 3)


@inline
def _d(block: np.ndarray, _: int) -> int:
    return block[49] >> 4 | block[51] & 0xF0 | block[53] >> 4 << 8 | block[55] >> 4 << 12


IQ1_M = replace(
    IQ1_S,
    name="IQ1_M",
    type_id=29,
    block_bytes=56,
    codes=Field(11, 8, _code),
    signs=Field(1, 8, _sign),
    scales=Field(3, 16, _scale, step=2, offset=1),
    d=Field(16, 256, _d),
)
