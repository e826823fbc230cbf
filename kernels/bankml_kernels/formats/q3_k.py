"""Q3_K: 256 third bits, 256 bit pairs, a six-bit scale for each 16 weights, and an f16."""

import numpy as np

from bankml_kernels.formats.record import Coded, Field, bit_pair, centred, nibble, packed
from bankml_kernels.runtime.jit import inline


@inline
def _code(block: np.ndarray, i: int) -> int:
    return bit_pair(block, 32, i) | (block[i % 32] >> i // 32 & 1) << 2


@inline
def _scale(block: np.ndarray, group: int) -> int:
    return nibble(block, 96, group, 16) | (block[104 + group % 4] >> 2 * (group // 4) & 3) << 4


Q3_K = Coded(
    "Q3_K",
    11,
    256,
    110,
    levels=centred(3),
    codes=Field(3, 1, _code),
    scales=Field(6, 16, _scale, offset=-32),
    d=packed(108, 16, 256),
    activations="Q8_K",
)
