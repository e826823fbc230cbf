"""RMS norm, times a weight."""

import math

import numpy as np

from bankml_kernels.matmul.kernel import GGML_ORDER, X86_ORDER
from bankml_kernels.ops.record import FLOATS, LANES, OpKernel, grain_of, require_floats
from bankml_kernels.runtime.cpu import AVX2, NEON
from bankml_kernels.runtime.jit import inline, jit
from bankml_kernels.runtime.program import Split, Step
from bankml_kernels.simd import Vec, convert, load, splat, store, sum_lanes

_DOUBLES = Vec("f64", LANES)


def norm_steps(
    kernel: OpKernel, x: np.ndarray, weight: np.ndarray, epsilon: float, out: np.ndarray
) -> list[Step]:
    """`x` and `out` are (rows, width), and may be one array."""
    kernel.require("norm")
    require_floats("x", x, "rows", "width")
    require_floats("weight", weight, x.shape[1])
    require_floats("out", out, *x.shape, written=True)
    if not 0 <= epsilon < math.inf:
        raise ValueError(f"epsilon must be finite and not negative, not {epsilon}")
    return [kernel.step(Split(x), weight, np.float32(epsilon), Split(out), grain=grain_of(x.shape[1]))]


@jit
def reference(x: np.ndarray, weight: np.ndarray, epsilon: np.float32, out: np.ndarray) -> None:
    rows, width = x.shape
    for row in range(rows):
        total = 0.0
        for i in range(width):
            total += np.float64(x[row, i]) ** 2
        scale = 1 / math.sqrt(total / width + epsilon)
        for i in range(width):
            out[row, i] = x[row, i] * scale * weight[i]


@inline
def _add_squares(total: float, x: np.ndarray, start: int | np.int64) -> float:
    for i in range(start, len(x)):
        total += x[i] * x[i]
    return total


@inline
def _mean_square(x: np.ndarray, whole: int) -> np.float32:
    """ggml adds the squares one by one in float64, and rounds their mean to float32.

    Any other order lands within `slack` of that sum. So where both ends of that bracket round alike, as they
    nearly always do, the slow chain of additions is not needed.
    """
    sums = splat(_DOUBLES, 0)
    for i in range(0, whole, LANES):
        values = load(FLOATS, x, i)
        sums += convert(_DOUBLES, values * values)
    total = _add_squares(sum_lanes(sums), x, whole)
    slack = total * len(x) * 2.0**-51
    if np.float32((total - slack) / len(x)) != np.float32((total + slack) / len(x)):
        total = _add_squares(0.0, x, np.int64(0))
    return np.float32(total / len(x))


@jit
def bracketed(x: np.ndarray, weight: np.ndarray, epsilon: np.float32, out: np.ndarray) -> None:
    rows, width = x.shape
    whole = width - width % LANES
    for row in range(rows):
        scale = np.float32(1) / np.sqrt(_mean_square(x[row], whole) + epsilon)
        for i in range(0, whole, LANES):
            store(out, (row, i), load(FLOATS, x, (row, i)) * scale * load(FLOATS, weight, i))
        for i in range(whole, width):
            out[row, i] = x[row, i] * scale * weight[i]


LADDER = (
    OpKernel("reference", "norm", reference, order="float64"),
    OpKernel("bracketed_neon", "norm", bracketed, NEON.features, X86_ORDER),
    OpKernel("bracketed", "norm", bracketed, AVX2.features, GGML_ORDER),
)
