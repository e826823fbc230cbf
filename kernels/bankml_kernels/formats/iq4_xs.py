"""IQ4_XS: an f16, a six-bit scale for each 32 weights, and 256 nibbles for IQ4_NL's levels."""

from bankml_kernels.formats.iq4_nl import IQ4_NL
from bankml_kernels.formats.record import Coded, joined, packed, strided

IQ4_XS = Coded(
    "IQ4_XS",
    23,
    256,
    136,
    levels=IQ4_NL.levels,
    codes=strided(8, 4, stride=16),
    scales=joined(strided(4, 4, 32, stride=1), strided(2, 2, 32, stride=1), offset=-32),
    d=packed(0, 16, 256),
    activations="Q8_K",
)
