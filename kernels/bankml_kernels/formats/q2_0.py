"""Q2_0: an f16, and two bits for each of 64 weights. Ternary models never use code 3."""

from bankml_kernels.formats.record import Coded, packed

Q2_0 = Coded("Q2_0", 42, 64, 18, levels=(-1, 0, 1, 2), codes=packed(2, 2), d=packed(0, 16, 64))
