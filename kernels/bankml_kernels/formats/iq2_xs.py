"""IQ2_XS: an f16, a nine-bit grid code and seven signs for each 8 weights, and a scale for each 16."""

import numpy as np

from bankml_kernels.formats.grids import even_sign, grid_record
from bankml_kernels.formats.record import Field, bits_at, packed
from bankml_kernels.runtime.jit import inline


@inline
def _code(block: np.ndarray, eight: int) -> int:
    return bits_at(block, 2 + 2 * eight, 0, 9)


@inline
def _sign(block: np.ndarray, i: int) -> int:
    return even_sign(block[3 + 2 * (i // 8)] >> 1, i)


IQ2_XS = grid_record(
    "IQ2_XS",
    17,
    74,
    codes=Field(9, 8, _code),
    signs=Field(1, 1, _sign),
    scales=packed(66, 4, 16, step=2, offset=1),
    d_unit=0.125,
)
