"""The two pieces of the baseline that must run without Python between ggml's calls."""

import time
from functools import cache
from typing import Any

import numba
import numpy as np
from numba import types

from bankml.reference.ggml import activation_format, generic_dot_function, quantise_activations
from bankml.reference.ggml_types import checked_activations, checked_matrix

CLOCK = time.CLOCK_MONOTONIC
_TIMESPEC_BYTES = 16
_clock_gettime = types.ExternalFunction("clock_gettime", types.intc(types.intc, types.intp))


@cache
def stamp_callback() -> Any:
    """A ggml abort callback that never aborts. Its data is int64 (1 + nodes, 2): a count, then timespecs."""

    @numba.cfunc(types.uint8(types.CPointer(types.int64)))
    def stamp(data: Any) -> int:
        data[0] += 1
        _clock_gettime(CLOCK, numba.carray(data, 1).ctypes.data + data[0] * _TIMESPEC_BYTES)
        return 0

    return stamp


@numba.njit(nogil=True)
def _dot_rows(dot: Any, cols: int, blocks: np.ndarray, quantised: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(blocks)):
        dot(cols, out[row:].ctypes.data, 0, blocks[row].ctypes.data, 0, quantised.ctypes.data, 0, 1)


def scalar_matvec(blocks: np.ndarray, format: str, x: np.ndarray) -> np.ndarray:
    """`generic_dot` for one token on one thread, fast enough to time: (rows,) from (cols,)."""
    matrix = checked_matrix(blocks, format)
    quantised = quantise_activations(checked_activations(x, matrix.cols)[0], activation_format(format))
    out = np.empty(matrix.rows, np.float32)
    _dot_rows(generic_dot_function(format), matrix.cols, matrix.blocks, quantised, out)
    return out
