"""The gated activations. A shape is (width,)."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bankml.conformance.ops.calls import (
    ROUNDING,
    TOLERANCE,
    BoundCall,
    Expected,
    OpCall,
    Place,
    sigmoid,
    unwritten,
)
from bankml.conformance.ops.spec import WIDTHS, NamedCall, OpSpec, batches, normal
from bankml.reference.ggml_ops import OpGraph, gate_graph
from bankml_kernels import ops
from bankml_kernels.ops import OpKernel
from bankml_kernels.ops.gates import GELU_CUBIC, GELU_SLOPE, OAI_LIMIT, OAI_SLOPE

# Each is (slope, factor, terms): the result is sigmoid(slope) * factor, and `terms` is the factor's size.
_Parts = tuple[np.ndarray, np.ndarray, np.ndarray]


def _clamped(gate: np.ndarray, up: np.ndarray) -> _Parts:
    gate, up = np.minimum(gate, OAI_LIMIT), up.clip(-OAI_LIMIT, OAI_LIMIT)
    return OAI_SLOPE * gate, gate * (up + 1), np.abs(gate) * (np.abs(up) + 1)


_FORMULAS: dict[str, Callable[[np.ndarray, np.ndarray], _Parts]] = {
    "swiglu": lambda gate, up: (gate, gate * up, np.abs(gate * up)),
    "geglu": lambda gate, up: (GELU_SLOPE * (gate + GELU_CUBIC * gate**3), gate * up, np.abs(gate * up)),
    "swiglu_oai": _clamped,
    "sigmoid_gate": lambda gate, up: (gate, up, np.abs(up)),
}


@dataclass(frozen=True)
class Gate(OpCall):
    gate: np.ndarray
    up: np.ndarray
    op: str = "swiglu"

    def bind(self, kernel: OpKernel, place: Place, threads: int) -> BoundCall:
        gate, up, out = map(place, (self.gate, self.up, unwritten(self.gate)))
        return BoundCall(ops.gate_steps(kernel, gate, up, out), (out,), {})

    def expected(self) -> Expected:
        slope, factor, terms = _FORMULAS[self.op](self.gate.astype(np.float64), self.up.astype(np.float64))
        share = sigmoid(slope)
        # A sigmoid that is made from tanh is only good to a rounding of 1.
        return [(share * factor, (TOLERANCE * share + 4 * ROUNDING) * terms)]

    def ggml_graph(self) -> OpGraph:
        return gate_graph(self.op, self.gate, self.up)


def _gate(op: str, rng: np.random.Generator, tokens: int, width: int) -> Gate:
    return Gate(normal(rng, tokens, width, scale=2), normal(rng, tokens, width), op)


def _cases(op: str, rng: np.random.Generator, width: int) -> Iterator[NamedCall]:
    for tokens in batches(width):
        yield f"{tokens} tokens of {width}", _gate(op, rng, tokens, width)
    call = _gate(op, rng, 5, width)
    call.gate[...] *= np.array([[0], [1e-6], [5], [50], [5000]], np.float32)  # exp overflows from 89
    yield f"zero, faint and huge gates of {width}", call
    yield f"large values behind the gates, of {width}", replace(call, up=10 * call.up)


SPECS = {
    op: OpSpec(
        usual_shapes=WIDTHS,
        cases=partial(_cases, op),
        ordinary=partial(_gate, op),
        raced=(model, (width,)),
    )
    for op, model, width in (
        ("swiglu", "Bonsai-1.7B", 6144),
        ("geglu", "Gemma 3 4B", 10240),
        ("swiglu_oai", "gpt-oss-20b", 2880),
        ("sigmoid_gate", "Qwen3.5-4B", 4096),
    )
}
