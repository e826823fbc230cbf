"""Q4_1: f16 d, an f16 that is added to every weight, and 32 nibbles."""

from bankml_kernels.formats.record import Coded, nibbles, packed, sign_flipped, unsigned

Q4_1 = Coded(
    "Q4_1",
    3,
    32,
    20,
    levels=unsigned(4),
    codes=nibbles(4),
    d=packed(0, 16, 32),
    dmin=sign_flipped(packed(2, 16, 32)),  # it is added, and a dmin is subtracted
    activations="Q8_1",
)
