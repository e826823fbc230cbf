"""Q5_0: an f16, the fifth bits of 32 weights, and their nibbles."""

from bankml_kernels.formats.record import Coded, centred, joined, packed, strided

_CODES = joined(strided(6, 4, stride=16), strided(2, 1, stride=1))
Q5_0 = Coded("Q5_0", 6, 32, 22, levels=centred(5), codes=_CODES, d=packed(0, 16, 32))
