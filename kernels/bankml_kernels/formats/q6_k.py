"""Q6_K: 256 nibbles, 256 top bit pairs, a signed byte of scale for each 16 weights, and an f16."""

import numpy as np

from bankml_kernels.formats.record import Coded, Field, bit_pair, centred, nibble, packed, sign_flipped
from bankml_kernels.runtime.jit import inline


@inline
def _code(block: np.ndarray, i: int) -> int:
    return nibble(block, 0, i, 128) | bit_pair(block, 128, i) << 4


Q6_K = Coded(
    "Q6_K",
    14,
    256,
    210,
    levels=centred(6),
    codes=Field(6, 1, _code),
    scales=sign_flipped(packed(192, 8, 16, offset=-128)),
    d=packed(208, 16, 256),
    activations="Q8_K",
)
