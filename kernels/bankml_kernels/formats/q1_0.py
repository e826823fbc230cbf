"""Q1_0: an f16, and a bit for each of 128 weights. A set bit is +d, and a clear one is -d."""

from bankml_kernels.formats.record import Coded, packed

Q1_0 = Coded("Q1_0", 41, 128, 18, levels=(-1, 1), codes=packed(2, 1), d=packed(0, 16, 128))
