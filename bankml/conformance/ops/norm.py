"""RMS norm. A shape is (width,)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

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
from bankml.reference.ggml_ops import OpGraph, norm_graph
from bankml_kernels import ops
from bankml_kernels.ops import OpKernel


@dataclass(frozen=True)
class Norm(OpCall):
    x: np.ndarray
    weight: np.ndarray
    epsilon: float
    axes = "row", "column"

    def bind(self, kernel: OpKernel, place: Place, threads: int) -> BoundCall:
        x, weight, out = map(place, (self.x, self.weight, unwritten(self.x)))
        return BoundCall(
            ops.norm_steps(kernel, x, weight, self.epsilon, out), (out,), {"x": x, "weight": weight}
        )

    def expected(self) -> Expected:
        x = self.x.astype(np.float64)
        out = x / np.sqrt(np.square(x).mean(axis=1, keepdims=True) + self.epsilon) * self.weight
        # After one large square, a float32 sum may round every later one the same way.
        return [(out, (TOLERANCE + ROUNDING * x.shape[1] / 2) * np.abs(out))]

    def ggml_graph(self) -> OpGraph:
        return norm_graph(self.x, self.weight, self.epsilon)


def _norm(rng: np.random.Generator, rows: int, width: int) -> Norm:
    return Norm(normal(rng, rows, width), normal(rng, width), 1e-5)


def _norm_cases(rng: np.random.Generator, width: int) -> Iterator[NamedCall]:
    for rows in batches(width):
        yield f"{rows} rows of {width}", _norm(rng, rows, width)
    call = _norm(rng, 6, width)
    call.x[0], call.x[1, 0], call.x[2, -1], call.x[3, width // 2] = 0, 3000, -3000, 80_000
    call.x[4:] *= np.array(
        [[1e-3], [1e-6]], np.float32
    )  # where epsilon matters, and where it is all there is
    for epsilon in 1e-5, 1e-6:
        yield f"zeros, outliers and faint rows of {width}, epsilon {epsilon}", replace(call, epsilon=epsilon)


SPEC = OpSpec(
    usual_shapes=WIDTHS,
    cases=_norm_cases,
    ordinary=_norm,
    raced=("Bonsai-1.7B", (2048,)),
)
