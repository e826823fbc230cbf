"""Q5_K: Q4_K, with 256 fifth bits before its nibbles."""

from dataclasses import replace

from bankml_kernels.formats.q4_k import Q4_K
from bankml_kernels.formats.record import joined, strided, unsigned

_CODES = joined(strided(48, 4, stride=32), strided(16, 1, stride=32))
Q5_K = replace(Q4_K, name="Q5_K", type_id=13, block_bytes=176, levels=unsigned(5), codes=_CODES)
