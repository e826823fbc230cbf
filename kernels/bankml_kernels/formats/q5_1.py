"""Q5_1: f16 d, an f16 that is added to every weight, the fifth bits of 32 weights, and their nibbles."""

from dataclasses import replace

from bankml_kernels.formats.q4_1 import Q4_1
from bankml_kernels.formats.q5_0 import five_bits
from bankml_kernels.formats.record import unsigned

Q5_1 = replace(Q4_1, name="Q5_1", type_id=7, block_bytes=24, levels=unsigned(5), codes=five_bits(4))
