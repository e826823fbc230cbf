"""Q5_0: an f16, the fifth bits of 32 weights, and their nibbles."""

import numpy as np

from bankml_kernels.formats.record import Coded, Field, centred, nibble, packed
from bankml_kernels.runtime.jit import inline


def five_bits(at: int) -> Field:
    """Four bytes of fifth bits from byte `at`, and then the nibbles."""
    nibbles_at = at + 4

    @inline
    def read(block: np.ndarray, i: int) -> int:
        return nibble(block, nibbles_at, i) | (block[at + i // 8] >> i % 8 & 1) << 4

    return Field(5, 1, read)


Q5_0 = Coded("Q5_0", 6, 32, 22, levels=centred(5), codes=five_bits(2), d=packed(0, 16, 32))
