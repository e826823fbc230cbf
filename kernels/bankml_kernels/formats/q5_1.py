"""Q5_1: f16 d, an f16 that is added to every weight, the fifth bits of 32 weights, and their nibbles."""

from dataclasses import replace

from bankml_kernels.formats.q4_1 import Q4_1
from bankml_kernels.formats.record import joined, strided, unsigned

_CODES = joined(strided(8, 4, stride=16), strided(4, 1, stride=1))
Q5_1 = replace(Q4_1, name="Q5_1", type_id=7, block_bytes=24, levels=unsigned(5), codes=_CODES)
