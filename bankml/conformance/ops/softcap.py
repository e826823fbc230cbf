"""The soft cap on logits. A shape is (vocabulary,)."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bankml.conformance.ops.calls import (
    ROUNDING,
    TOLERANCE,
    BoundCall,
    Expected,
    OpCall,
    Place,
    unwritten,
)
from bankml.conformance.ops.spec import WIDTHS, NamedCall, OpSpec, batches, normal
from bankml.reference.ggml_ops import OpGraph, softcap_graph
from bankml_kernels.ops import OpKernel
from bankml_kernels.ops.gates import softcap_steps

_WIDTH_IN_CACHE = 2048


@dataclass(frozen=True)
class Softcap(OpCall):
    x: np.ndarray
    cap: float

    def bind(self, kernel: OpKernel, place: Place, threads: int) -> BoundCall:
        x, out = place(self.x), place(unwritten(self.x))
        return BoundCall(softcap_steps(kernel, x, self.cap, out), (out,), {})

    def expected(self) -> Expected:
        out = self.cap * np.tanh(self.x.astype(np.float64) / self.cap)
        # A tanh that is made from a sigmoid is only good to a few roundings of 1.
        return [(out, TOLERANCE * np.abs(out) + 8 * ROUNDING * self.cap)]

    def ggml_graph(self) -> OpGraph:
        return softcap_graph(self.x, self.cap)


def _softcap(rng: np.random.Generator, tokens: int, width: int) -> Softcap:
    return Softcap(normal(rng, tokens, width, scale=15), 30.0)


def _cases(rng: np.random.Generator, width: int) -> Iterator[NamedCall]:
    for tokens in batches(width):
        yield f"{tokens} tokens of {width}", _softcap(rng, tokens, width)
    x = normal(rng, 5, width) * np.array([[0], [1e-3], [1], [100], [1e6]], np.float32)
    for cap in 0.5, 50.0:
        yield f"zero, faint and huge logits of {width}, capped at {cap}", Softcap(x, cap)


SPEC = OpSpec(
    usual_shapes=(*WIDTHS[:3], (66_000,)),  # past what 16 bits count
    cases=_cases,
    ordinary=_softcap,
    raced=("Gemma 4 E2B", (262_144,)),
    smallest=lambda shape: (min(shape[0], _WIDTH_IN_CACHE),),
)
