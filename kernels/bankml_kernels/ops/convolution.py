"""LFM2's short convolution: out = c * conv(b * x), causal and depthwise, over three tokens.

A token's result depends only on its own products and the two before, which `history` carries from call to
call. So no way of cutting a prompt into batches changes a bit.
"""

import numpy as np

from bankml_kernels.matmul.kernel import GGML_ORDER
from bankml_kernels.ops.elementwise import by_columns, grain_of_columns
from bankml_kernels.ops.record import FLOATS, LANES, OpKernel, require_floats
from bankml_kernels.runtime.jit import jit
from bankml_kernels.runtime.program import Step
from bankml_kernels.simd import fma, load, store

TAPS = 3
_CURRENT_FIRST = "the current token first"


def convolution_steps(
    kernel: OpKernel, bcx: np.ndarray, taps: np.ndarray, history: np.ndarray, out: np.ndarray
) -> list[Step]:
    """`bcx` is (tokens, 3 * channels). `taps` (3, channels) and `history` (2, channels) are oldest first."""
    kernel.require("convolution")
    require_floats("out", out, "tokens", "channels", written=True)
    tokens, channels = out.shape
    require_floats("bcx", bcx, tokens, 3 * channels)
    require_floats("taps", taps, TAPS, channels)
    require_floats("history", history, TAPS - 1, channels, written=True)
    arrays = *np.split(bcx, 3, axis=1), taps, history, out
    return [kernel.step(*map(by_columns, arrays), grain=grain_of_columns(4 * tokens))]


def _rungs(history_first: bool) -> tuple[OpKernel, OpKernel]:
    @jit
    def reference(
        b: np.ndarray, c: np.ndarray, x: np.ndarray, taps: np.ndarray, history: np.ndarray, out: np.ndarray
    ) -> None:
        """Each is (rows, some channels). It fills `out`, and leaves the last two products in `history`."""
        for token in range(len(out)):
            for i in range(out.shape[1]):
                older, old, new = history[0, i], history[1, i], b[token, i] * x[token, i]
                if history_first:
                    total = fma(new, taps[2, i], fma(old, taps[1, i], older * taps[0, i] + np.float32(0)))
                else:
                    total = fma(older, taps[0, i], fma(old, taps[1, i], new * taps[2, i]))
                out[token, i] = c[token, i] * total
                history[0, i], history[1, i] = old, new

    @jit
    def vectors(
        b: np.ndarray, c: np.ndarray, x: np.ndarray, taps: np.ndarray, history: np.ndarray, out: np.ndarray
    ) -> None:
        whole = out.shape[1] - out.shape[1] % LANES
        for token in range(len(out)):
            for i in range(0, whole, LANES):
                older, old = load(FLOATS, history, (0, i)), load(FLOATS, history, (1, i))
                new = load(FLOATS, b, (token, i)) * load(FLOATS, x, (token, i))
                first, middle = load(FLOATS, taps, (0, i)), load(FLOATS, taps, (1, i))
                last = load(FLOATS, taps, (2, i))
                if history_first:  # ggml's sum starts at zero, which turns a negative zero positive
                    total = fma(new, last, fma(old, middle, older * first + 0))
                else:
                    total = fma(older, first, fma(old, middle, new * last))
                store(out, (token, i), load(FLOATS, c, (token, i)) * total)
                store(history, (0, i), old)
                store(history, (1, i), new)
        reference(
            b[:, whole:], c[:, whole:], x[:, whole:], taps[:, whole:], history[:, whole:], out[:, whole:]
        )

    order = GGML_ORDER if history_first else _CURRENT_FIRST
    names = ("reference", "history_first") if history_first else ("reference_current_first", "current_first")
    return (
        OpKernel(names[0], "convolution", reference, order=order),
        OpKernel(names[1], "convolution", vectors, order=order),
    )


(_REFERENCE, _HISTORY_FIRST), _OTHER_ORDER = _rungs(True), _rungs(False)
LADDER = (_REFERENCE, *_OTHER_ORDER, _HISTORY_FIRST)
