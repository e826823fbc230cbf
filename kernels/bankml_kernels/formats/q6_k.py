"""Q6_K: 256 nibbles, 256 top bit pairs, a signed byte of scale for each 16 weights, and an f16."""

from bankml_kernels.formats.record import Coded, centred, joined, packed, sign_flipped, strided

Q6_K = Coded(
    "Q6_K",
    14,
    256,
    210,
    levels=centred(6),
    codes=joined(strided(0, 4, stride=64), strided(128, 2, stride=32)),
    scales=sign_flipped(packed(192, 8, 16, offset=-128)),
    d=packed(208, 16, 256),
    activations="Q8_K",
)
