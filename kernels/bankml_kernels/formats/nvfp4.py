"""NVFP4: an eight-bit float for each 16 weights, and 64 of MXFP4's four-bit floats."""

import numpy as np

from bankml_kernels.formats.mxfp4 import MXFP4
from bankml_kernels.formats.record import Coded, Field, nibble, packed
from bankml_kernels.runtime.jit import inline


@inline
def _code(block: np.ndarray, i: int) -> int:
    return nibble(block, 4, i, 16)


NVFP4 = Coded(
    "NVFP4",
    40,
    64,
    36,
    levels=MXFP4.levels,
    codes=Field(4, 1, _code),
    d=packed(0, 8, 16),
    d_type="float8_e4m3fn",
    d_unit=0.5,
)
