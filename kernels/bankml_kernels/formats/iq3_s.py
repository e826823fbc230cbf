"""IQ3_S: an f16, the low bytes of 64 grid codes, their ninth bits, 256 signs, and 8 scales."""

import numpy as np

from bankml_kernels.formats.grids import grid_record
from bankml_kernels.formats.record import Field, bits_at, packed
from bankml_kernels.runtime.jit import inline


@inline
def _code(block: np.ndarray, four: int) -> int:
    return block[2 + four] | bits_at(block, 66, four, 1) << 8


IQ3_S = grid_record(
    "IQ3_S",
    21,
    110,
    codes=Field(9, 4, _code),
    signs=packed(74, 1),
    scales=packed(106, 4, 32, step=2, offset=1),
)
