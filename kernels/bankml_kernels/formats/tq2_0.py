"""TQ2_0: 256 bit pairs, and an f16."""

from bankml_kernels.formats.record import Coded, packed, strided

TQ2_0 = Coded(
    "TQ2_0",
    35,
    256,
    66,
    levels=(-1, 0, 1, 2),
    codes=strided(0, 2, stride=32),
    d=packed(64, 16, 256),
    activations="Q8_K",
)
