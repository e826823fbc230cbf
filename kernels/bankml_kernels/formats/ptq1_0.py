"""PTQ1_0, of PrismML's fork of llama.cpp: 128 ternary weights in TQ1_0's bytes, and an f16."""

import numpy as np

from bankml_kernels.formats.record import Coded, Field, packed
from bankml_kernels.formats.tq1_0 import trit
from bankml_kernels.runtime.jit import inline


@inline
def _code(block: np.ndarray, i: int) -> int:
    if i < 80:
        return trit(block[i % 16], i // 16)
    if i < 120:
        return trit(block[16 + i % 8], (i - 80) // 8)
    return trit(block[24 + i % 2], (i - 120) // 2)


PTQ1_0 = Coded("PTQ1_0", 143, 128, 28, levels=(-1, 0, 1), codes=Field(2, 1, _code), d=packed(26, 16, 128))
