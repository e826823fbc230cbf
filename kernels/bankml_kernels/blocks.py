"""Formats whose block is an f16 scale and then codes. A weight is (step * code - zero) * scale."""

from typing import NamedTuple

import numpy as np

from bankml_kernels.runtime.jit import inline
from bankml_kernels.simd import Vec, convert, load, sum_lanes

SCALE_BYTES = 2
# Activations are quantised 32 at a time, so that is the longest run of integer arithmetic.
SPAN = 32

_f16x1, _f32x1 = Vec("f16", 1), Vec("f32", 1)


class BlockFormat(NamedTuple):
    name: str
    weights: int
    bits: int
    step: int
    zero: int

    @property
    def spans(self) -> int:
        return self.weights // SPAN

    @property
    def nbytes(self) -> int:
        return SCALE_BYTES + self.weights * self.bits // 8


Q1_0 = BlockFormat("Q1_0", 128, bits=1, step=2, zero=1)
Q2_0 = BlockFormat("Q2_0", 64, bits=2, step=1, zero=1)
Q4_0 = BlockFormat("Q4_0", 32, bits=4, step=1, zero=8)
Q8_0 = BlockFormat("Q8_0", 32, bits=8, step=1, zero=0)  # its codes are signed


@inline
def read_scale(blocks: np.ndarray, row: int, at: int) -> np.float32:
    """The f16 at byte `at` of a row."""
    return sum_lanes(convert(_f32x1, load(_f16x1, blocks, (row, at))))
