"""PTQ1_0, of PrismML's fork of llama.cpp: 128 ternary weights in TQ1_0's bytes, and an f16."""

from bankml_kernels.formats.record import Coded, packed
from bankml_kernels.formats.tq1_0 import trits

PTQ1_0 = Coded("PTQ1_0", 143, 128, 28, levels=(-1, 0, 1), codes=trits(16, 8, 2), d=packed(26, 16, 128))
