"""IQ2_S: an f16, the low bytes of 32 grid codes, 256 signs, the codes' top bits, and 16 scales."""

import numpy as np
from gguf import quants

from bankml_kernels.formats.grids import grid_of, with_signs
from bankml_kernels.formats.record import Coded, Field, bits_at, packed
from bankml_kernels.runtime.jit import inline


@inline
def _code(block: np.ndarray, eight: int) -> int:
    return block[2 + eight] | bits_at(block, 66, 2 * eight, 2) << 8


IQ2_S = Coded(
    "IQ2_S",
    22,
    256,
    82,
    levels=with_signs(quants.IQ2_S.grid_map),
    grid=grid_of("IQ2_S"),
    codes=Field(10, 8, _code),
    signs=packed(34, 1),
    scales=packed(74, 4, 16, step=2, offset=1),
    d=packed(0, 16, 256),
    d_unit=0.125,
    activations="Q8_K",
)
