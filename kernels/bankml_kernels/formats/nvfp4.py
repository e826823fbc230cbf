"""NVFP4: an eight-bit float for each 16 weights, and 64 of MXFP4's four-bit floats."""

from bankml_kernels.formats.mxfp4 import MXFP4
from bankml_kernels.formats.record import Coded, packed, strided

NVFP4 = Coded(
    "NVFP4",
    40,
    64,
    36,
    levels=MXFP4.levels,
    codes=strided(4, 4, stride=8),
    d=packed(0, 8, 16),
    d_type="float8_e4m3fn",
    d_unit=0.5,
)
