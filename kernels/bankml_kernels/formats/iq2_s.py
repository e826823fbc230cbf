"""IQ2_S: an f16, the low bytes of 32 grid codes, 256 signs, the codes' top bits, and 16 scales."""

import numpy as np

from bankml_kernels.formats.grids import grid_record
from bankml_kernels.formats.record import Field, bits_at, packed
from bankml_kernels.runtime.jit import inline


@inline
def _code(block: np.ndarray, eight: int) -> int:
    return block[2 + eight] | bits_at(block, 66, 2 * eight, 2) << 8


IQ2_S = grid_record(
    "IQ2_S",
    22,
    82,
    codes=Field(10, 8, _code),
    signs=packed(34, 1),
    scales=packed(74, 4, 16, step=2, offset=1),
    d_unit=0.125,
)
