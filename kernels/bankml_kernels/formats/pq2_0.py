"""PQ2_0, of PrismML's fork of llama.cpp: Q2_0 in blocks of 128. Early files give it Q2_0's type number."""

from dataclasses import replace

from bankml_kernels.formats.q2_0 import Q2_0
from bankml_kernels.formats.record import packed

PQ2_0 = replace(Q2_0, name="PQ2_0", type_id=142, block_weights=128, block_bytes=34, d=packed(0, 16, 128))
