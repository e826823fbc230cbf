"""The convolution before a gated delta layer: out = silu(conv(x)), causal and depthwise."""

import math

import numpy as np

from bankml_kernels.ops.elementwise import by_columns, grain_of_columns
from bankml_kernels.ops.exponential import sigmoid
from bankml_kernels.ops.record import FLOATS, LANES, OpKernel, require_floats
from bankml_kernels.runtime.jit import inline, jit
from bankml_kernels.runtime.program import Step
from bankml_kernels.simd import fma, load, splat, store

_sigmoid = sigmoid(LANES)


def ssm_conv_steps(
    kernel: OpKernel, x: np.ndarray, taps: np.ndarray, history: np.ndarray, out: np.ndarray
) -> list[Step]:
    """`x` and `out` are (tokens, channels). `history` has a row fewer than `taps`. Both are oldest first."""
    kernel.require("ssm_conv")
    require_floats("x", x, "tokens", "channels")
    require_floats("out", out, *x.shape, written=True)
    require_floats("history", history, "earlier tokens", x.shape[1], written=True)
    require_floats("taps", taps, len(history) + 1, x.shape[1])
    if np.may_share_memory(x, out):
        raise ValueError("the convolution cannot write over x")
    return [kernel.step(*map(by_columns, (x, taps, history, out)), grain=grain_of_columns(4 * len(x)))]


@inline
def _remember(x: np.ndarray, history: np.ndarray) -> None:
    for age in range(len(history)):
        source = len(x) + age - len(history)
        for i in range(x.shape[1]):
            history[age, i] = x[source, i] if source >= 0 else history[len(x) + age, i]


@jit
def reference(x: np.ndarray, taps: np.ndarray, history: np.ndarray, out: np.ndarray) -> None:
    """Each is (rows, some channels). It fills `out`, and leaves the last inputs in `history`."""
    for token in range(len(x)):
        for i in range(x.shape[1]):
            total = 0.0
            for tap in range(len(taps)):
                source = token + tap - len(history)
                total += np.float64(x[source, i] if source >= 0 else history[token + tap, i]) * taps[tap, i]
            out[token, i] = total / (1 + math.exp(-total))
    _remember(x, history)


@jit
def vectors(x: np.ndarray, taps: np.ndarray, history: np.ndarray, out: np.ndarray) -> None:
    whole, past = x.shape[1] - x.shape[1] % LANES, len(history)
    for token in range(len(x)):
        earlier = max(0, past - token)
        for i in range(0, whole, LANES):
            total = splat(FLOATS, 0)
            for tap in range(earlier):
                total = fma(load(FLOATS, history, (token + tap, i)), load(FLOATS, taps, (tap, i)), total)
            for tap in range(earlier, past + 1):
                total = fma(load(FLOATS, x, (token + tap - past, i)), load(FLOATS, taps, (tap, i)), total)
            store(out, (token, i), total * _sigmoid(total))
    for age in range(past):
        for i in range(0, whole, LANES):
            at = len(x) + age
            kept = load(FLOATS, x, (at - past, i)) if at >= past else load(FLOATS, history, (at, i))
            store(history, (age, i), kept)
    reference(x[:, whole:], taps[:, whole:], history[:, whole:], out[:, whole:])


LADDER = (
    OpKernel("reference", "ssm_conv", reference, order="float64"),
    OpKernel("vectors", "ssm_conv", vectors, order="the oldest token first"),
)
