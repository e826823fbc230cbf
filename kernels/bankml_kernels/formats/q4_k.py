"""Q4_K: f16 d, f16 dmin, a six-bit scale and min for each 32 weights, and 256 nibbles."""

import numpy as np

from bankml_kernels.formats.record import Coded, Field, nibble, packed, unsigned
from bankml_kernels.runtime.jit import inline


@inline
def _code(block: np.ndarray, i: int) -> int:
    return nibble(block, 16, i, 64)


def _six_bits(is_min: int) -> Field:
    @inline
    def read(block: np.ndarray, group: int) -> int:
        """The first four have a byte each. The rest have a nibble, and the top bits of those bytes."""
        byte = block[4 + 4 * is_min + group % 4]
        return byte & 63 if group < 4 else block[8 + group] >> 4 * is_min & 15 | byte >> 6 << 4

    return Field(6, 32, read)


Q4_K = Coded(
    "Q4_K",
    12,
    256,
    144,
    levels=unsigned(4),
    codes=Field(4, 1, _code),
    scales=_six_bits(0),
    mins=_six_bits(1),
    d=packed(0, 16, 256),
    dmin=packed(2, 16, 256),
    activations="Q8_K",
)
