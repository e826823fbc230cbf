"""IQ3_XXS: an f16, a grid code for each 4 weights, and for each 32 four times seven signs and a scale."""

from bankml_kernels.formats.grids import grid_record, signs_and_scales
from bankml_kernels.formats.record import packed

_SIGNS, _SCALES = signs_and_scales(66, 4)
IQ3_XXS = grid_record(
    "IQ3_XXS",
    18,
    98,
    codes=packed(2, 8, 4),
    signs=_SIGNS,
    scales=_SCALES,
    d_unit=0.25,
)
