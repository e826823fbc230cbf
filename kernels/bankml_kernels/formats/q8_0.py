"""Q8_0: an f16, and a signed byte for each of 32 weights."""

import numpy as np

from bankml_kernels.formats.record import Coded, Field, centred, packed
from bankml_kernels.runtime.jit import inline


@inline
def _code(block: np.ndarray, i: int) -> int:
    return block[2 + i] ^ 0x80


Q8_0 = Coded("Q8_0", 8, 32, 34, levels=centred(8), codes=Field(8, 1, _code), d=packed(0, 16, 32))
