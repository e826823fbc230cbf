"""MXFP4: a power of two, and 32 four-bit floats. Its levels are those floats doubled."""

import numpy as np
from gguf import quants

from bankml_kernels.formats.record import Coded, Field, nibble, packed
from bankml_kernels.runtime.jit import inline


@inline
def _code(block: np.ndarray, i: int) -> int:
    return nibble(block, 1, i)


MXFP4 = Coded(
    "MXFP4",
    39,
    32,
    17,
    levels=quants.MXFP4.kvalues,
    codes=Field(4, 1, _code),
    d=packed(0, 8, 32),
    d_type="float8_e8m0fnu",
    d_unit=0.5,
)
