"""Q4_0: an f16, and a nibble for each of 32 weights."""

from bankml_kernels.formats.record import Coded, centred, nibbles, packed

Q4_0 = Coded("Q4_0", 2, 32, 18, levels=centred(4), codes=nibbles(2), d=packed(0, 16, 32))
