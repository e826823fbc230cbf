"""IQ3_XXS: an f16, a grid code for each 4 weights, and for each 32 four times seven signs and a scale."""

import numpy as np
from gguf import quants

from bankml_kernels.formats.grids import even_sign, grid_of, with_signs
from bankml_kernels.formats.record import Coded, Field, bits_at, packed
from bankml_kernels.runtime.jit import inline


@inline
def _sign(block: np.ndarray, i: int) -> int:
    return even_sign(bits_at(block, 66 + 4 * (i // 32), 7 * (i // 8 % 4), 7), i)


@inline
def _scale(block: np.ndarray, group: int) -> int:
    return block[69 + 4 * group] >> 4


IQ3_XXS = Coded(
    "IQ3_XXS",
    18,
    256,
    98,
    levels=with_signs(quants.IQ3_XXS.grid_map),
    grid=grid_of("IQ3_XXS"),
    codes=packed(2, 8, 4),
    signs=Field(1, 1, _sign),
    scales=Field(4, 32, _scale, step=2, offset=1),
    d=packed(0, 16, 256),
    d_unit=0.25,
    activations="Q8_K",
)
