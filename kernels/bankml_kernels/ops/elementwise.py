"""SwiGLU, and the addition of residuals and biases."""

import math

import numpy as np

from bankml_kernels.matmul.kernel import GGML_ORDER, X86_ORDER
from bankml_kernels.ops.exponential import ggml_exp
from bankml_kernels.ops.record import FLOATS, GATES, LANES, WIDTHS, OpKernel, grain_of, require_floats
from bankml_kernels.runtime.cpu import NEON, InstructionSet
from bankml_kernels.runtime.jit import jit
from bankml_kernels.runtime.program import Split, Step
from bankml_kernels.simd import Vec, load, store

# Whole vectors of any width, so that only a row's last slice has a ragged end.
_COLUMNS = 64
_FEWEST_ROWS = 16


def gate_steps(kernel: OpKernel, gate: np.ndarray, up: np.ndarray, out: np.ndarray) -> list[Step]:
    """For SwiGLU, out = silu(gate) * up. Each is (tokens, width), and `out` may be either of the others."""
    kernel.require(*GATES)
    require_floats("gate", gate, "tokens", "width")
    require_floats("up", up, *gate.shape)
    require_floats("out", out, *gate.shape, written=True)
    parts, grain = divided(4, gate, up, out)
    return [kernel.step(*parts, grain=grain)]


def add_step(x: np.ndarray, y: np.ndarray) -> Step:
    """x += y, where `x` is (tokens, width), and `y` is that or (width,)."""
    require_floats("x", x, "tokens", "width", written=True)
    require_floats("y", y, *(x.shape if y.ndim > 1 else x.shape[1:]))
    return Step(_add, *divided(1, x, np.broadcast_to(y, x.shape)))


def divided(work: int, *arrays: np.ndarray) -> tuple[tuple[Split, ...], int]:
    """With the grain, for `work` on each value. Columns of a long batch would defeat the prefetcher."""
    tokens, width = arrays[0].shape
    if tokens >= _FEWEST_ROWS:
        return tuple(map(Split, arrays)), grain_of(work * width)
    return tuple(map(by_columns, arrays)), grain_of_columns(work * tokens)


def by_columns(array: np.ndarray) -> Split:
    return Split(array, axis=1, unit=_COLUMNS)


def grain_of_columns(values_a_column: int) -> int:
    return grain_of(_COLUMNS * values_a_column)


@jit
def _add(x: np.ndarray, y: np.ndarray) -> None:
    tokens, width = x.shape
    whole = width - width % LANES
    for token in range(tokens):
        for i in range(0, whole, LANES):
            store(x, (token, i), load(FLOATS, x, (token, i)) + load(FLOATS, y, (token, i)))
        for i in range(whole, width):
            x[token, i] += y[token, i]


@jit
def reference(gate: np.ndarray, up: np.ndarray, out: np.ndarray) -> None:
    for token in range(len(gate)):
        for i in range(gate.shape[1]):
            x = np.float64(gate[token, i])
            out[token, i] = x / (1 + math.exp(-x)) * up[token, i]


def _polynomial(isa: InstructionSet) -> OpKernel:
    lanes, floats, exp = isa.lanes, Vec("f32", isa.lanes), ggml_exp(isa.lanes)

    @jit
    def swiglu(gate: np.ndarray, up: np.ndarray, out: np.ndarray) -> None:
        tokens, width = gate.shape
        whole = width - width % lanes
        for token in range(tokens):
            for i in range(0, whole, lanes):
                x = load(floats, gate, (token, i))
                store(out, (token, i), x / (1 + exp(0 - x)) * load(floats, up, (token, i)))
            for i in range(whole, width):  # here ggml calls the C library
                last = gate[token, i]
                out[token, i] = last / (np.float32(1) + np.exp(-last)) * up[token, i]

    order = X86_ORDER if isa == NEON else GGML_ORDER
    return OpKernel(f"polynomial_{isa.name}", "swiglu", swiglu, isa.features, order)


LADDER = (OpKernel("reference", "swiglu", reference, order="float64"), *map(_polynomial, (NEON, *WIDTHS)))
