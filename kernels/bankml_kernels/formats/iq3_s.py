"""IQ3_S: an f16, the low bytes of 64 grid codes, their ninth bits, 256 signs, and 8 scales."""

from bankml_kernels.formats.grids import grid_record
from bankml_kernels.formats.record import joined, packed

IQ3_S = grid_record(
    "IQ3_S",
    21,
    110,
    codes=joined(packed(2, 8, 4), packed(66, 1, 4)),
    signs=packed(74, 1),
    scales=packed(106, 4, 32, step=2, offset=1),
)
