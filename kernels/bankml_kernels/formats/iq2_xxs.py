"""IQ2_XXS: an f16, and for each 32 weights four grid codes, four times seven signs and a four-bit scale."""

import numpy as np

from bankml_kernels.formats.grids import grid_record, signs_and_scales
from bankml_kernels.formats.record import Field
from bankml_kernels.runtime.jit import inline


@inline
def _code(block: np.ndarray, eight: int) -> int:
    return block[2 + 8 * (eight // 4) + eight % 4]


_SIGNS, _SCALES = signs_and_scales(6, 8)
IQ2_XXS = grid_record(
    "IQ2_XXS",
    16,
    66,
    codes=Field(8, 8, _code),
    signs=_SIGNS,
    scales=_SCALES,
    d_unit=0.125,
)
