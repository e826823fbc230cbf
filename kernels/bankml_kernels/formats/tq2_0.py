"""TQ2_0: 256 bit pairs, and an f16."""

from bankml_kernels.formats.record import Coded, bit_pairs, packed

TQ2_0 = Coded(
    "TQ2_0",
    35,
    256,
    66,
    levels=(-1, 0, 1, 2),
    codes=bit_pairs(0),
    d=packed(64, 16, 256),
    activations="Q8_K",
)
