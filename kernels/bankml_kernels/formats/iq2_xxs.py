"""IQ2_XXS: an f16, and for each 32 weights four grid codes, four times seven signs and a four-bit scale."""

import numpy as np
from gguf import quants

from bankml_kernels.formats.grids import even_sign, grid_of, with_signs
from bankml_kernels.formats.record import Coded, Field, bits_at, packed
from bankml_kernels.runtime.jit import inline


@inline
def _code(block: np.ndarray, eight: int) -> int:
    return block[2 + 8 * (eight // 4) + eight % 4]


@inline
def _sign(block: np.ndarray, i: int) -> int:
    return even_sign(bits_at(block, 6 + 8 * (i // 32), 7 * (i // 8 % 4), 7), i)


@inline
def _scale(block: np.ndarray, group: int) -> int:
    return block[9 + 8 * group] >> 4


IQ2_XXS = Coded(
    "IQ2_XXS",
    16,
    256,
    66,
    levels=with_signs(quants.IQ2_XXS.grid_map),
    grid=grid_of("IQ2_XXS"),
    codes=Field(8, 8, _code),
    signs=Field(1, 1, _sign),
    scales=Field(4, 32, _scale, step=2, offset=1),
    d=packed(0, 16, 256),
    d_unit=0.125,
    activations="Q8_K",
)
