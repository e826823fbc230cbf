"""IQ4_XS: an f16, a six-bit scale for each 32 weights, and 256 nibbles for IQ4_NL's levels."""

import numpy as np

from bankml_kernels.formats.iq4_nl import IQ4_NL
from bankml_kernels.formats.record import Coded, Field, nibble, nibbles, packed
from bankml_kernels.runtime.jit import inline


@inline
def _scale(block: np.ndarray, group: int) -> int:
    return nibble(block, 4, group, 2) | (block[2 + group // 4] >> 2 * (group % 4) & 3) << 4


IQ4_XS = Coded(
    "IQ4_XS",
    23,
    256,
    136,
    levels=IQ4_NL.levels,
    codes=nibbles(8),
    scales=Field(6, 32, _scale, offset=-32),
    d=packed(0, 16, 256),
    activations="Q8_K",
)
