"""TQ1_0: 256 ternary weights, five to a byte, and an f16."""

import numpy as np

from bankml_kernels.formats.record import Coded, Field, packed
from bankml_kernels.runtime.jit import inline


@inline
def trit(byte: int, place: int) -> int:
    """A byte is a fraction of 256, and its weights are that fraction's digits in base 3."""
    return (byte * (1, 3, 9, 27, 81)[place] & 255) * 3 >> 8


@inline
def _code(block: np.ndarray, i: int) -> int:
    if i < 160:
        return trit(block[i % 32], i // 32)
    if i < 240:
        return trit(block[32 + i % 16], (i - 160) // 16)
    return trit(block[48 + i % 4], (i - 240) // 4)


TQ1_0 = Coded(
    "TQ1_0",
    34,
    256,
    54,
    levels=(-1, 0, 1),
    codes=Field(2, 1, _code),
    d=packed(52, 16, 256),
    activations="Q8_K",
)
