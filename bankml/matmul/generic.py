"""For a format that no record describes: dequantise a few rows in NumPy, multiply, and move on.

It is slow, and takes one thread, but it needs no second copy of the weights.
"""

from functools import cache

import numpy as np

from bankml.gguf import dequantise
from bankml_kernels.activations import FLOAT32, Floats
from bankml_kernels.matmul.kernel import Kernel

GENERIC = "generic"
_WEIGHTS_AT_A_TIME = 1 << 18  # as float32 they stay in cache until they are multiplied


@cache
def generic_kernel(format: str) -> Kernel:
    def multiply(blocks: np.ndarray, x: Floats, out: np.ndarray) -> None:
        rows = max(1, _WEIGHTS_AT_A_TIME // x.values.shape[-1])
        for first in range(0, len(blocks), rows):
            weights = dequantise(blocks[first : first + rows], format)
            # Not BLAS: its threads would ignore the thread count, and spin against ours.
            np.einsum("...c,rc->...r", x.values, weights, out=out[..., first : first + rows])

    return Kernel(GENERIC, format, multiply, multiply, activations=FLOAT32, order="NumPy's")
