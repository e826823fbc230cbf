"""The step behind a matrix's own scale, and behind taking a fused matrix's output apart."""

import numpy as np

from bankml_kernels.ops.record import grain_of
from bankml_kernels.runtime.jit import jit
from bankml_kernels.runtime.program import Split, Step


def scale_step(x: np.ndarray, scale: np.float32, out: np.ndarray) -> Step:
    """out = x * scale, each (tokens, width). `x` may be strided, or be `out`."""
    return Step(_scale, (Split(x), np.array([scale], np.float32), Split(out)), grain_of(x.shape[1]))


@jit
def _scale(x: np.ndarray, scale: np.ndarray, out: np.ndarray) -> None:
    for token in range(len(x)):
        for i in range(x.shape[1]):
            out[token, i] = x[token, i] * scale[0]
