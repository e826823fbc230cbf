"""LFM2's short convolution. A shape is (channels,)."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bankml.conformance.ops.calls import (
    TOLERANCE,
    BoundCall,
    Expected,
    OpCall,
    Place,
    unwritten,
)
from bankml.conformance.ops.spec import WIDTHS, NamedCall, OpSpec, batches, normal
from bankml_kernels import ops
from bankml_kernels.ops import OpKernel
from bankml_kernels.ops.convolution import TAPS


@dataclass(frozen=True)
class Convolution(OpCall):
    bcx: np.ndarray
    taps: np.ndarray
    history: np.ndarray
    axes = "token", "channel"

    def bind(self, kernel: OpKernel, place: Place, threads: int) -> BoundCall:
        bcx, taps, history = map(place, (self.bcx, self.taps, self.history))
        out = place(unwritten(self.bcx[:, : taps.shape[1]]))
        return BoundCall(
            ops.convolution_steps(kernel, bcx, taps, history, out), (out, history), {"taps": taps}
        )

    def expected(self) -> Expected:
        b, c, x = np.split(self.bcx.astype(np.float64), 3, axis=1)
        products = np.concatenate([self.history, b * x])
        terms = np.stack([c * tap * products[age : age + len(c)] for age, tap in enumerate(self.taps)])
        history = products[len(c) :]
        return [
            (terms.sum(axis=0), TOLERANCE * np.abs(terms).sum(axis=0)),
            (history, TOLERANCE * np.abs(history)),
        ]

    def ggml_graph(self) -> None:
        return None


def _convolution(rng: np.random.Generator, tokens: int, width: int) -> Convolution:
    return Convolution(normal(rng, tokens, 3 * width), normal(rng, TAPS, width), normal(rng, TAPS - 1, width))


def _convolution_cases(rng: np.random.Generator, width: int) -> Iterator[NamedCall]:
    for tokens in batches(width):
        yield f"{tokens} tokens of {width}", _convolution(rng, tokens, width)
    call = _convolution(rng, 3, width)
    call.history[...], call.bcx[1] = 0, 3000 * call.bcx[1]
    yield f"no history, and outliers, of {width}", call


SPEC = OpSpec(
    usual_shapes=WIDTHS,
    cases=_convolution_cases,
    ordinary=_convolution,
    raced=("LFM2.5-2.6B", (2048,)),
)
