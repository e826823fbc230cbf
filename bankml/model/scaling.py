"""The steps behind a matrix's own scale, and behind taking a result apart."""

import numpy as np

from bankml_kernels.ops.record import FLOATS, LANES, grain_of
from bankml_kernels.runtime.jit import jit
from bankml_kernels.runtime.program import Split, Step
from bankml_kernels.simd import load, store


def scale_step(x: np.ndarray, scale: np.float32, out: np.ndarray) -> Step:
    """out = x * scale, each (tokens, width). `x` may be some columns of a wider array, or be `out`."""
    return Step(_scale, (Split(x), np.array([scale], np.float32), Split(out)), grain_of(x.shape[1]))


def regroup_step(x: np.ndarray, heads: tuple[int, int], out: np.ndarray) -> Step:
    """Each row is a grid of `heads`, and leaves as its transpose."""
    grids = x.reshape(len(x), *heads, -1), out.reshape(len(x), *heads[::-1], -1)
    return Step(_regroup, tuple(map(Split, grids)), grain_of(x.shape[1]))


@jit
def _scale(x: np.ndarray, scale: np.ndarray, out: np.ndarray) -> None:
    whole = x.shape[1] - x.shape[1] % LANES
    for token in range(len(x)):
        for i in range(0, whole, LANES):
            store(out, (token, i), load(FLOATS, x, (token, i)) * scale[0])
        for i in range(whole, x.shape[1]):
            out[token, i] = x[token, i] * scale[0]


@jit
def _regroup(x: np.ndarray, out: np.ndarray) -> None:
    for token in range(len(x)):
        for row in range(x.shape[1]):
            for column in range(x.shape[2]):
                for i in range(x.shape[3]):
                    out[token, column, row, i] = x[token, row, column, i]
