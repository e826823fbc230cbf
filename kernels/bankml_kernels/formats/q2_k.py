"""Q2_K: a byte of scale and min for each 16 weights, 256 bit pairs, f16 d and f16 dmin."""

import numpy as np

from bankml_kernels.formats.record import Coded, Field, bit_pairs, packed, unsigned
from bankml_kernels.runtime.jit import inline


@inline
def _scale(block: np.ndarray, group: int) -> int:
    return block[group] & 15


@inline
def _min(block: np.ndarray, group: int) -> int:
    return block[group] >> 4


Q2_K = Coded(
    "Q2_K",
    10,
    256,
    84,
    levels=unsigned(2),
    codes=bit_pairs(16),
    scales=Field(4, 16, _scale),
    mins=Field(4, 16, _min),
    d=packed(80, 16, 256),
    dmin=packed(82, 16, 256),
    activations="Q8_K",
)
