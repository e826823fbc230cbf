"""For kernels whose block is an f16 scale and then codes."""

import numpy as np

from bankml_kernels.runtime.jit import inline
from bankml_kernels.simd import Vec, convert, load, sum_lanes

SCALE_BYTES = 2
# Activations are quantised 32 at a time, so that is the longest run of integer arithmetic.
SPAN = 32

_f16x1, _f32x1 = Vec("f16", 1), Vec("f32", 1)


@inline
def read_scale(blocks: np.ndarray, row: int, at: int) -> np.float32:
    """The f16 at byte `at` of a row."""
    return sum_lanes(convert(_f32x1, load(_f16x1, blocks, (row, at))))
