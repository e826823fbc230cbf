"""TQ2_0: 256 bit pairs, and an f16."""

import numpy as np

from bankml_kernels.formats.record import Coded, Field, bit_pair, packed
from bankml_kernels.runtime.jit import inline


@inline
def _code(block: np.ndarray, i: int) -> int:
    return bit_pair(block, 0, i)


TQ2_0 = Coded(
    "TQ2_0",
    35,
    256,
    66,
    levels=(-1, 0, 1, 2),
    codes=Field(2, 1, _code),
    d=packed(64, 16, 256),
    activations="Q8_K",
)
