"""One call of each op: its steps on any kernel, its result in float64 with a bound, and ggml's graph."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bankml.reference import ggml_ops
from bankml.reference.ggml_ops import OpGraph
from bankml_kernels import ops
from bankml_kernels.ops import OpKernel, Rope
from bankml_kernels.ops.cache import append
from bankml_kernels.runtime.program import Program, Step

ROUNDING = 2.0**-24
# Of the sum of an output's absolute terms. It leaves room for a polynomial in place of exp.
TOLERANCE = 256 * ROUNDING
UNDERFLOW = 1e-30
_SPARE_CELLS = 70  # more than a tile

# Gives a copy of an array, somewhere of the caller's choosing.
Place = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class BoundCall:
    steps: list[Step]
    outputs: tuple[np.ndarray, ...]
    read_only: dict[str, np.ndarray]  # inputs that the model goes on to use


class OpCall(ABC):
    axes: ClassVar[tuple[str, ...]] = "token", "column"  # of the outputs

    @property
    def products(self) -> int:
        """Roughly how many a plain kernel makes."""
        return self.nbytes

    @abstractmethod
    def bind(self, kernel: OpKernel, place: Place, threads: int) -> BoundCall:
        """On copies of the inputs, with outputs that start as NaN."""

    @abstractmethod
    def expected(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each output, its value in float64 and the most that a right kernel is off by."""

    @abstractmethod
    def ggml_graph(self, threads: int) -> OpGraph | None:
        """Of the first output. None if no graph of ggml's does this op alone."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """That a call must read."""


def _unwritten(like: np.ndarray) -> np.ndarray:
    return np.full_like(like, np.nan)


@dataclass(frozen=True)
class Norm(OpCall):
    x: np.ndarray
    weight: np.ndarray
    epsilon: float
    axes = "row", "column"

    def bind(self, kernel: OpKernel, place: Place, threads: int) -> BoundCall:
        x, weight, out = map(place, (self.x, self.weight, _unwritten(self.x)))
        return BoundCall(
            ops.norm_steps(kernel, x, weight, self.epsilon, out), (out,), {"x": x, "weight": weight}
        )

    def expected(self) -> list[tuple[np.ndarray, np.ndarray]]:
        x = self.x.astype(np.float64)
        out = x / np.sqrt(np.square(x).mean(axis=1, keepdims=True) + self.epsilon) * self.weight
        # After one large square, a float32 sum may round every later one the same way.
        return [(out, (TOLERANCE + ROUNDING * x.shape[1] / 2) * np.abs(out))]

    def ggml_graph(self, threads: int) -> OpGraph:
        return ggml_ops.norm_graph(self.x, self.weight, self.epsilon, threads)

    @property
    def nbytes(self) -> int:
        return self.x.nbytes + self.weight.nbytes


@dataclass(frozen=True)
class Swiglu(OpCall):
    gate: np.ndarray
    up: np.ndarray

    def bind(self, kernel: OpKernel, place: Place, threads: int) -> BoundCall:
        gate, up, out = map(place, (self.gate, self.up, _unwritten(self.gate)))
        return BoundCall(ops.gate_steps(kernel, gate, up, out), (out,), {})

    def expected(self) -> list[tuple[np.ndarray, np.ndarray]]:
        gate = self.gate.astype(np.float64)
        out = gate * np.exp(-np.logaddexp(0, -gate)) * self.up
        # A sigmoid that is made from tanh is only good to a rounding of 1.
        return [(out, TOLERANCE * np.abs(out) + 4 * ROUNDING * np.abs(gate * self.up))]

    def ggml_graph(self, threads: int) -> OpGraph:
        return ggml_ops.swiglu_graph(self.gate, self.up, threads)

    @property
    def nbytes(self) -> int:
        return self.gate.nbytes + self.up.nbytes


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

    def expected(self) -> list[tuple[np.ndarray, np.ndarray]]:
        dims, apart = self.rope.dims, self.rope.apart
        out, bound, table = self.x.astype(np.float64), np.zeros(self.x.shape), self._table()
        first = np.arange(dims) - apart * (np.arange(dims) // apart % 2)
        terms = np.stack([out[..., first] * table[:, None, 0], out[..., first + apart] * table[:, None, 1]])
        out[..., :dims], bound[..., :dims] = terms.sum(axis=0), TOLERANCE * np.abs(terms).sum(axis=0)
        return [(out, bound)]

    def ggml_graph(self, threads: int) -> OpGraph:
        return ggml_ops.rope_graph(self.x, self.position, self.rope, threads)

    @property
    def nbytes(self) -> int:
        return self.x.nbytes


@dataclass(frozen=True)
class Convolution(OpCall):
    bcx: np.ndarray
    taps: np.ndarray
    history: np.ndarray
    axes = "token", "channel"

    def bind(self, kernel: OpKernel, place: Place, threads: int) -> BoundCall:
        bcx, taps, history = map(place, (self.bcx, self.taps, self.history))
        out = place(_unwritten(self.bcx[:, : taps.shape[1]]))
        return BoundCall(
            ops.convolution_steps(kernel, bcx, taps, history, out), (out, history), {"taps": taps}
        )

    def expected(self) -> list[tuple[np.ndarray, np.ndarray]]:
        b, c, x = np.split(self.bcx.astype(np.float64), 3, axis=1)
        products = np.concatenate([self.history, b * x])
        terms = np.stack([c * tap * products[age : age + len(c)] for age, tap in enumerate(self.taps)])
        history = products[len(c) :]
        return [
            (terms.sum(axis=0), TOLERANCE * np.abs(terms).sum(axis=0)),
            (history, TOLERANCE * np.abs(history)),
        ]

    def ggml_graph(self, threads: int) -> None:
        return None

    @property
    def nbytes(self) -> int:
        return self.bcx.nbytes + self.taps.nbytes + self.history.nbytes


@dataclass(frozen=True)
class Attention(OpCall):
    """`k` and `v` are the whole context, and `q` belongs to its last tokens."""

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    axes = "token", "head", "dimension"

    def bind(self, kernel: OpKernel, place: Place, threads: int) -> BoundCall:
        """The cells past the end hold NaN, as those of a cache that was rewound may hold anything."""
        past, (cells, kv_heads, head_size) = len(self.k) - len(self.q), self.k.shape
        filled = ops.kv_cache(kv_heads, head_size, cells + _SPARE_CELLS)
        for array in filled:
            array.view(np.float16)[...] = np.nan
        append(self.k, self.v, filled, np.zeros(1, np.int64), np.arange(kv_heads))
        cache = ops.KVCache(*map(place, filled))
        q, k, v, out = map(place, (self.q, self.k[past:], self.v[past:], _unwritten(self.q)))
        steps = ops.attention_steps(kernel, q, k, v, cache, place(np.array([past])), out, threads, {})
        return BoundCall(steps, (out,), {"the cache's keys": cache.keys, "the cache's values": cache.values})

    def expected(self) -> list[tuple[np.ndarray, np.ndarray]]:
        (tokens, heads, head_size), (cells, kv_heads, _) = self.q.shape, self.k.shape
        out, bound = np.empty(self.q.shape), np.empty(self.q.shape)
        seen, group = np.tri(tokens, cells, cells - tokens, bool), heads // kv_heads
        for kv_head in range(kv_heads):
            k, v = (x[:, kv_head].astype(np.float16).astype(np.float64) for x in (self.k, self.v))
            own = slice(kv_head * group, (kv_head + 1) * group)
            q = self.q[:, own].swapaxes(0, 1).astype(np.float64) / math.sqrt(head_size)
            scores = np.where(seen, q @ k.T, -np.inf)
            weights = np.exp(scores - scores.max(axis=2, keepdims=True))
            weights /= weights.sum(axis=2, keepdims=True)
            # A score's rounding is a relative error of its weight, and long sums add theirs.
            largest_terms = (np.abs(q) @ np.abs(k).T).max(axis=2, keepdims=True)
            roundings = 2 * math.sqrt(head_size) * largest_terms + cells / 8
            out[:, own] = (weights @ v).swapaxes(0, 1)
            bound[:, own] = ((TOLERANCE + ROUNDING * roundings) * (weights @ np.abs(v))).swapaxes(0, 1)
        return [(out, bound)]

    def ggml_graph(self, threads: int) -> OpGraph:
        return ggml_ops.attention_graph(self.q, self.k, self.v, threads)

    @property
    def products(self) -> int:
        return 2 * self.q.size * len(self.k)

    @property
    def nbytes(self) -> int:
        return (self.k.size + self.v.size) * np.dtype(np.float16).itemsize
