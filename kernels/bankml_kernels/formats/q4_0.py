"""Q4_0: an f16, and a nibble for each of 32 weights."""

import numpy as np

from bankml_kernels.formats.record import Coded, Field, centred, nibble, packed
from bankml_kernels.runtime.jit import inline


@inline
def _code(block: np.ndarray, i: int) -> int:
    return nibble(block, 2, i)


Q4_0 = Coded("Q4_0", 2, 32, 18, levels=centred(4), codes=Field(4, 1, _code), d=packed(0, 16, 32))
