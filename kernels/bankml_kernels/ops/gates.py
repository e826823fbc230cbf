"""The gated activations other than SwiGLU, and the soft cap. Each is a few products and one sigmoid."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from bankml_kernels.ops.elementwise import divided
from bankml_kernels.ops.exponential import sigmoid
from bankml_kernels.ops.record import FLOATS, LANES, OpKernel, require_floats
from bankml_kernels.runtime.jit import inline, jit
from bankml_kernels.runtime.program import Step
from bankml_kernels.simd import Vec, Vector, load, maximum, splat, store
from bankml_kernels.simd.shapes import f32x1

GELU_SLOPE, GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715  # of its tanh form, written as a sigmoid
OAI_SLOPE, OAI_LIMIT = 1.702, 7.0

Formula = Callable[[Vector, Vector], Vector]


def softcap_steps(kernel: OpKernel, x: np.ndarray, cap: float, out: np.ndarray) -> list[Step]:
    """out = cap * tanh(x / cap), each (tokens, width). They may be one array."""
    kernel.require("softcap")
    require_floats("x", x, "tokens", "width")
    require_floats("out", out, *x.shape, written=True)
    if not 0 < cap < math.inf:
        raise ValueError(f"the cap must be positive and finite, not {cap}")
    (values, capped), grain = divided(4, x, out)
    return [kernel.step(values, np.float32(cap), capped, grain=grain)]


@jit
def geglu(gate: np.ndarray, up: np.ndarray, out: np.ndarray) -> None:
    for token in range(len(gate)):
        for i in range(gate.shape[1]):
            x = np.float64(gate[token, i])
            out[token, i] = x / (1 + math.exp(-GELU_SLOPE * (x + GELU_CUBIC * x**3))) * up[token, i]


@jit
def swiglu_oai(gate: np.ndarray, up: np.ndarray, out: np.ndarray) -> None:
    for token in range(len(gate)):
        for i in range(gate.shape[1]):
            x, y = min(gate[token, i], OAI_LIMIT), min(max(up[token, i], -OAI_LIMIT), OAI_LIMIT)
            out[token, i] = x / (1 + math.exp(-OAI_SLOPE * x)) * (y + 1)


@jit
def sigmoid_gate(gate: np.ndarray, up: np.ndarray, out: np.ndarray) -> None:
    for token in range(len(gate)):
        for i in range(gate.shape[1]):
            out[token, i] = up[token, i] / (1 + math.exp(-np.float64(gate[token, i])))


@jit
def softcap(x: np.ndarray, cap: np.float32, out: np.ndarray) -> None:
    for token in range(len(x)):
        for i in range(x.shape[1]):
            out[token, i] = cap * math.tanh(np.float64(x[token, i]) / cap)


@cache
def _formulas(lanes: int) -> dict[str, Formula]:
    floats, squash = Vec("f32", lanes), sigmoid(lanes)

    @inline
    def at_most(x: Vector, limit: float) -> Vector:
        return 0 - maximum(splat(floats, -limit), 0 - x)

    @inline
    def gelu_times(gate: Vector, up: Vector) -> Vector:
        return gate * squash(gate * (gate * gate * (GELU_SLOPE * GELU_CUBIC) + GELU_SLOPE)) * up

    @inline
    def clamped(gate: Vector, up: Vector) -> Vector:
        x = at_most(gate, OAI_LIMIT)
        return x * squash(x * OAI_SLOPE) * (at_most(maximum(splat(floats, -OAI_LIMIT), up), OAI_LIMIT) + 1)

    @inline
    def gated(gate: Vector, up: Vector) -> Vector:
        return squash(gate) * up

    @inline
    def capped(x: Vector, cap: Vector) -> Vector:
        return (squash(x * (2 / cap)) * 2 - 1) * cap

    return {"geglu": gelu_times, "swiglu_oai": clamped, "sigmoid_gate": gated, "softcap": capped}


def _gate_in_vectors(op: str) -> Callable[..., None]:
    many, one = _formulas(LANES)[op], _formulas(1)[op]

    @jit
    def vectors(gate: np.ndarray, up: np.ndarray, out: np.ndarray) -> None:
        tokens, width = gate.shape
        whole = width - width % LANES
        for token in range(tokens):
            for i in range(0, whole, LANES):
                store(out, (token, i), many(load(FLOATS, gate, (token, i)), load(FLOATS, up, (token, i))))
            for i in range(whole, width):
                store(out, (token, i), one(load(f32x1, gate, (token, i)), load(f32x1, up, (token, i))))

    return vectors


def _cap_in_vectors() -> Callable[..., None]:
    many, one = _formulas(LANES)["softcap"], _formulas(1)["softcap"]

    @jit
    def vectors(x: np.ndarray, cap: np.float32, out: np.ndarray) -> None:
        tokens, width = x.shape
        whole = width - width % LANES
        for token in range(tokens):
            for i in range(0, whole, LANES):
                store(out, (token, i), many(load(FLOATS, x, (token, i)), splat(FLOATS, cap)))
            for i in range(whole, width):
                store(out, (token, i), one(load(f32x1, x, (token, i)), splat(f32x1, cap)))

    return vectors


LADDERS = {
    op: (
        OpKernel("reference", op, reference, order="float64"),
        OpKernel("polynomial", op, _cap_in_vectors() if reference is softcap else _gate_in_vectors(op)),
    )
    for op, reference in (
        ("geglu", geglu),
        ("swiglu_oai", swiglu_oai),
        ("sigmoid_gate", sigmoid_gate),
        ("softcap", softcap),
    )
}
