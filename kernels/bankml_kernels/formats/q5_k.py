"""Q5_K: Q4_K, with 256 fifth bits before its nibbles."""

from dataclasses import replace

import numpy as np

from bankml_kernels.formats.q4_k import Q4_K
from bankml_kernels.formats.record import Field, nibble, unsigned
from bankml_kernels.runtime.jit import inline


@inline
def _code(block: np.ndarray, i: int) -> int:
    return nibble(block, 48, i, 64) | (block[16 + i % 32] >> i // 32 & 1) << 4


Q5_K = replace(Q4_K, name="Q5_K", type_id=13, block_bytes=176, levels=unsigned(5), codes=Field(5, 1, _code))
