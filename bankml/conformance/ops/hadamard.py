"""The Hadamard rotation of a matmul's input. A shape is (width, block)."""

import math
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
from bankml.conformance.ops.spec import NamedCall, OpSpec, batches, normal
from bankml.reference.ggml_ops import OpGraph, hadamard_graph, hadamard_signs
from bankml_kernels.ops import OpKernel
from bankml_kernels.ops.hadamard import hadamard_steps


@dataclass(frozen=True)
class Hadamard(OpCall):
    x: np.ndarray
    signs: np.ndarray
    block: int

    def bind(self, kernel: OpKernel, place: Place, threads: int) -> BoundCall:
        x, signs, out = map(place, (self.x, self.signs, unwritten(self.x)))
        return BoundCall(hadamard_steps(kernel, x, signs, self.block, out), (out,), {"x": x, "signs": signs})

    def expected(self) -> Expected:
        terms = (self.x.astype(np.float64) * self.signs).reshape(-1, self.block) / math.sqrt(self.block)
        out = terms @ hadamard_signs(self.block)
        bound = TOLERANCE * np.abs(terms).sum(axis=1).repeat(self.block)
        return [(out.reshape(self.x.shape), bound.reshape(self.x.shape))]

    def ggml_graph(self) -> OpGraph:
        return hadamard_graph(self.x, self.signs, self.block)


def _hadamard(rng: np.random.Generator, tokens: int, width: int, block: int) -> Hadamard:
    return Hadamard(normal(rng, tokens, width), rng.choice(np.array([-1, 1], np.float32), width), block)


def _cases(rng: np.random.Generator, width: int, block: int) -> Iterator[NamedCall]:
    for tokens in batches(width):
        yield f"{tokens} tokens of {width} in blocks of {block}", _hadamard(rng, tokens, width, block)
    call = _hadamard(rng, 4, width, block)
    call.x[0], call.x[1], call.x[2, -1], call.x[3] = 0, call.signs, 80_000, 1e-12 * call.x[3]
    yield f"zeros, one sum, an outlier and a faint row, of {width} in blocks of {block}", call


SPEC = OpSpec(
    # Blocks below, at and above a vector, and odd counts of them.
    usual_shapes=((3, 1), (28, 4), (48, 16), (32, 32), (640, 128), (17408, 1024)),
    cases=_cases,
    ordinary=_hadamard,
    raced=("Bonsai 2 27B", (5120, 1024)),
    words="rows of {:,} in blocks of {:,}",
    smallest=lambda shape: (shape[1], shape[1]),
)
