"""Q4_0: an f16, and a nibble for each of 32 weights."""

from bankml_kernels.formats.record import Coded, centred, packed, strided

Q4_0 = Coded("Q4_0", 2, 32, 18, levels=centred(4), codes=strided(2, 4, stride=16), d=packed(0, 16, 32))
