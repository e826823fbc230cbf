"""Q4_1: f16 d, an f16 that is added to every weight, and 32 nibbles."""

import numpy as np

from bankml_kernels.formats.record import Coded, Field, nibbles, packed, unsigned
from bankml_kernels.runtime.jit import inline


@inline
def _negated_offset(block: np.ndarray, _: int) -> int:
    return (block[2] | block[3] << 8) ^ 0x8000


Q4_1 = Coded(
    "Q4_1",
    3,
    32,
    20,
    levels=unsigned(4),
    codes=nibbles(4),
    d=packed(0, 16, 32),
    dmin=Field(16, 32, _negated_offset),
    activations="Q8_1",
)
