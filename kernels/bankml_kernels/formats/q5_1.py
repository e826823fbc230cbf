"""Q5_1: f16 d, an f16 that is added to every weight, the fifth bits of 32 weights, and their nibbles."""

import numpy as np

from bankml_kernels.formats.q4_1 import Q4_1
from bankml_kernels.formats.record import Coded, Field, nibble, packed, unsigned
from bankml_kernels.runtime.jit import inline


@inline
def _code(block: np.ndarray, i: int) -> int:
    return nibble(block, 8, i) | (block[4 + i // 8] >> i % 8 & 1) << 4


Q5_1 = Coded(
    "Q5_1",
    7,
    32,
    24,
    levels=unsigned(5),
    codes=Field(5, 1, _code),
    d=packed(0, 16, 32),
    dmin=Q4_1.dmin,
    activations="Q8_1",
)
