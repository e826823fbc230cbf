"""Q8_0: an f16, and a signed byte for each of 32 weights."""

from bankml_kernels.formats.record import Coded, centred, packed, sign_flipped

Q8_0 = Coded("Q8_0", 8, 32, 34, levels=centred(8), codes=sign_flipped(packed(2, 8)), d=packed(0, 16, 32))
