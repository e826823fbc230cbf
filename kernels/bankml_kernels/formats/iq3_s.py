"""IQ3_S: an f16, the low bytes of 64 grid codes, their ninth bits, 256 signs, and 8 scales."""

import numpy as np
from gguf import quants

from bankml_kernels.formats.grids import grid_of, with_signs
from bankml_kernels.formats.record import Coded, Field, bits_at, packed
from bankml_kernels.runtime.jit import inline


@inline
def _code(block: np.ndarray, four: int) -> int:
    return block[2 + four] | bits_at(block, 66, four, 1) << 8


IQ3_S = Coded(
    "IQ3_S",
    21,
    256,
    110,
    levels=with_signs(quants.IQ3_S.grid_map),
    grid=grid_of("IQ3_S"),
    codes=Field(9, 4, _code),
    signs=packed(74, 1),
    scales=packed(106, 4, 32, step=2, offset=1),
    d=packed(0, 16, 256),
    activations="Q8_K",
)
