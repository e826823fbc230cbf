"""The convolution before a gated delta layer. A shape is (channels, taps)."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bankml.conformance.ops.calls import (
    TOLERANCE,
    BoundCall,
    Expected,
    OpCall,
    Place,
    sigmoid,
    unwritten,
)
from bankml.conformance.ops.spec import NamedCall, OpSpec, batches, normal
from bankml.reference.ggml_ops import OpGraph, convolution_graph
from bankml_kernels.ops import OpKernel
from bankml_kernels.ops.ssm_conv import ssm_conv_steps


@dataclass(frozen=True)
class SsmConv(OpCall):
    x: np.ndarray
    taps: np.ndarray
    history: np.ndarray
    axes = "token", "channel"

    def bind(self, kernel: OpKernel, place: Place, threads: int) -> BoundCall:
        x, taps, history, out = map(place, (self.x, self.taps, self.history, unwritten(self.x)))
        return BoundCall(ssm_conv_steps(kernel, x, taps, history, out), (out, history), {"taps": taps})

    def expected(self) -> Expected:
        inputs, tokens = np.concatenate([self.history, self.x], dtype=np.float64), len(self.x)
        terms = np.stack([tap * inputs[age : age + tokens] for age, tap in enumerate(self.taps)])
        total, history = terms.sum(axis=0), inputs[tokens:]
        # SiLU's slope is about 1 at most, so it adds nothing to the sum's error. The history is only copied.
        return [
            (total * sigmoid(total), TOLERANCE * np.abs(terms).sum(axis=0)),
            (history, np.zeros(history.shape)),
        ]

    def ggml_graph(self) -> OpGraph:
        return convolution_graph(np.vstack([self.history, self.x]), self.taps, silu=True)


def _ssm_conv(rng: np.random.Generator, tokens: int, channels: int, taps: int) -> SsmConv:
    return SsmConv(*(normal(rng, rows, channels) for rows in (tokens, taps, taps - 1)))


def _cases(rng: np.random.Generator, channels: int, taps: int) -> Iterator[NamedCall]:
    described = f"{channels} channels with {taps} taps"
    for tokens in sorted({*batches(channels), taps - 1, taps}):
        yield f"{tokens} tokens of {described}", _ssm_conv(rng, tokens, channels, taps)
    call = _ssm_conv(rng, taps + 2, channels, taps)
    call.history[...], call.x[1] = 0, 3000 * call.x[1]  # exp overflows from 89
    yield f"no history, and outliers, of {described}", call


SPEC = OpSpec(
    usual_shapes=((1, 4), (77, 4), (576, 2), (80, 7), (10240, 4)),
    cases=_cases,
    ordinary=_ssm_conv,
    raced=("Qwen3.5-4B", (8192, 4)),
    words="{:,} channels with {} taps",
    smallest=lambda shape: (min(shape[0], 512), shape[1]),
)
