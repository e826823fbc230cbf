"""RoPE. A shape is (heads, head size, rotated dimensions, distance within a pair)."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bankml.conformance.ops.calls import (
    TOLERANCE,
    BoundCall,
    Expected,
    OpCall,
    Place,
)
from bankml.conformance.ops.spec import NamedCall, OpSpec, batches, normal
from bankml.reference.ggml_ops import OpGraph, rope_graph
from bankml_kernels import ops
from bankml_kernels.ops import OpKernel, Rope
from bankml_kernels.runtime.program import Program


@dataclass(frozen=True)
class Rotation(OpCall):
    x: np.ndarray
    rope: Rope
    position: int
    axes = "token", "head", "dimension"

    def _table(self) -> np.ndarray:
        table = ops.rope_table(self.rope, len(self.x))
        Program([ops.rope_table_step(self.rope, np.array([self.position]), table)]).run(1)
        return table

    def bind(self, kernel: OpKernel, place: Place, threads: int) -> BoundCall:
        x, table = place(self.x), place(self._table())
        return BoundCall(ops.rope_steps(kernel, x, table, self.rope), (x,), {"table": table})

    def expected(self) -> Expected:
        dims, apart = self.rope.dims, self.rope.apart
        out, bound, table = self.x.astype(np.float64), np.zeros(self.x.shape), self._table()
        first = np.arange(dims) - apart * (np.arange(dims) // apart % 2)
        terms = np.stack([out[..., first] * table[:, None, 0], out[..., first + apart] * table[:, None, 1]])
        out[..., :dims], bound[..., :dims] = terms.sum(axis=0), TOLERANCE * np.abs(terms).sum(axis=0)
        return [(out, bound)]

    def ggml_graph(self) -> OpGraph:
        return rope_graph(self.x, self.position, self.rope)


def _rotation(
    rng: np.random.Generator,
    tokens: int,
    heads: int,
    head_size: int,
    dims: int,
    apart: int,
    position: int = 1024,
) -> Rotation:
    rope = Rope(dims, pairing="adjacent" if apart == 1 else "halves")
    return Rotation(normal(rng, tokens, heads, head_size), rope, position)


def _rope_cases(rng: np.random.Generator, *shape: int) -> Iterator[NamedCall]:
    heads, head_size, dims, apart = shape
    described = f"{heads} heads of {head_size}, turning {dims} values that are {apart} apart"
    for tokens in batches(heads * head_size):
        # Only far into a context does every pair turn enough to be told from one that was left alone.
        position = 3 if tokens == 2 else 30_000
        yield (
            f"{tokens} tokens from {position}, {described}",
            _rotation(rng, tokens, heads, head_size, dims, apart, position),
        )


SPEC = OpSpec(
    usual_shapes=((9, 64, 64, 1), (2, 128, 128, 64), (3, 40, 40, 1), (1, 40, 40, 20), (5, 80, 32, 16)),
    cases=_rope_cases,
    ordinary=_rotation,
    raced=("Bonsai-1.7B", (16, 128, 128, 64)),
    words="{} heads of {}",
)
