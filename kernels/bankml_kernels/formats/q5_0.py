"""Q5_0: an f16, the fifth bits of 32 weights, and their nibbles."""

import numpy as np

from bankml_kernels.formats.record import Coded, Field, centred, nibble, packed
from bankml_kernels.runtime.jit import inline


@inline
def _code(block: np.ndarray, i: int) -> int:
    return nibble(block, 6, i) | (block[2 + i // 8] >> i % 8 & 1) << 4


Q5_0 = Coded("Q5_0", 6, 32, 22, levels=centred(5), codes=Field(5, 1, _code), d=packed(0, 16, 32))
