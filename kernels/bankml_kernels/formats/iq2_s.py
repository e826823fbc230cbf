"""IQ2_S: an f16, the low bytes of 32 grid codes, 256 signs, the codes' top bits, and 16 scales."""

from bankml_kernels.formats.grids import grid_record
from bankml_kernels.formats.record import joined, packed

IQ2_S = grid_record(
    "IQ2_S",
    22,
    82,
    codes=joined(packed(2, 8, 8), packed(66, 2, 8)),
    signs=packed(34, 1),
    scales=packed(74, 4, 16, step=2, offset=1),
    d_unit=0.125,
)
