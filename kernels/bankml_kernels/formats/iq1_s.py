"""IQ1_S: an f16, the low bytes of 32 grid codes, and for each four their top bits, a scale and a sign.

The grid is ternary, and the sign moves its values an eighth up or down.
"""

import numpy as np

from bankml_kernels.formats.grids import grid_record, with_signs
from bankml_kernels.formats.record import Field, bits_at
from bankml_kernels.runtime.jit import inline


@inline
def _code(block: np.ndarray, eight: int) -> int:
    return block[2 + eight] | bits_at(block, 34 + 2 * (eight // 4), 3 * (eight % 4), 3) << 8


@inline
def _scale(block: np.ndarray, group: int) -> int:
    return block[35 + 2 * group] >> 4 & 7


@inline
def _sign(block: np.ndarray, group: int) -> int:
    return block[35 + 2 * group] >> 7


IQ1_S = grid_record(
    "IQ1_S",
    19,
    50,
    levels=with_signs((-7, 1, 9), (-9, -1, 7)),
    codes=Field(11, 8, _code),
    signs=Field(1, 32, _sign),
    scales=Field(3, 32, _scale, step=2, offset=1),
    d_unit=0.125,
)
