"""Q3_K: 256 third bits, 256 bit pairs, a six-bit scale for each 16 weights, and an f16."""

from bankml_kernels.formats.record import Coded, centred, joined, packed, strided

Q3_K = Coded(
    "Q3_K",
    11,
    256,
    110,
    levels=centred(3),
    codes=joined(strided(32, 2, stride=32), strided(0, 1, stride=32)),
    scales=joined(strided(96, 4, 16, stride=8), strided(104, 2, 16, stride=4), offset=-32),
    d=packed(108, 16, 256),
    activations="Q8_K",
)
