"""MXFP4: a power of two, and 32 four-bit floats. Its levels are those floats doubled."""

from gguf import quants

from bankml_kernels.formats.record import Coded, nibbles, packed

MXFP4 = Coded(
    "MXFP4",
    39,
    32,
    17,
    levels=quants.MXFP4.kvalues,
    codes=nibbles(1),
    d=packed(0, 8, 32),
    d_type="float8_e8m0fnu",
    d_unit=0.5,
)
