"""For kernels whose block is an f16 scale and then codes."""

import numpy as np

from bankml_kernels.runtime.jit import inline
from bankml_kernels.simd import convert, load, sum_lanes
from bankml_kernels.simd.shapes import f16x1, f32x1

SCALE_BYTES = 2
# Activations are quantised 32 at a time, so that is the longest run of integer arithmetic.
SPAN = 32


@inline
def read_scale(blocks: np.ndarray, row: int, at: int) -> np.float32:
    """The f16 at byte `at` of a row."""
    return sum_lanes(convert(f32x1, load(f16x1, blocks, (row, at))))
