"""Attention. A shape is (heads, KV heads, head size, the most cells).

It may add a lower limit on the cells of a long batch.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from bankml.conformance.ops.calls import (
    NEGLIGIBLE,
    ROUNDING,
    TOLERANCE,
    BoundCall,
    Expected,
    OpCall,
    Place,
    unwritten,
)
from bankml.conformance.ops.spec import WHOLE_BATCH, NamedCall, OpSpec, normal
from bankml.conformance.result import Shape
from bankml.reference.ggml_ops import OpGraph, attention_graph, seen_cells
from bankml_kernels import ops
from bankml_kernels.ops import OpKernel
from bankml_kernels.ops.cache import append, ring_cells
from bankml_kernels.ops.online_softmax import NO_WINDOW, Sight, full_sight

MAX_CELLS = 1 << 17
_SPARE_CELLS = 70  # more than a tile
# Tokens and the cells that the last of them sees: around the ends of tiles, and of each form's range.
_ATTENTION_BATCHES = (
    (1, 1),
    (1, 2),
    (1, 64),
    (1, 65),
    (1, 257),
    (2, 2),
    (5, 131),
    (13, 70),
    (64, 64),
    (67, 300),
)


@dataclass(frozen=True)
class Attention(OpCall):
    """`k` and `v` are the context after its first `dropped` tokens, and `q` belongs to its last ones."""

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    sight: Sight | None = None  # for sliding attention
    dropped: int = 0
    must_append: bool = False  # the cache lacks the cells of `q`'s tokens, so writing those is checked too
    axes = "token", "head", "dimension"

    def bind(self, kernel: OpKernel, place: Place, threads: int) -> BoundCall:
        past = len(self.k) - len(self.q)
        capacity = min(self.dropped + len(self.k) + _SPARE_CELLS, ring_cells(self._window, len(self.q)))
        held = slice(past if self.must_append else None)
        cache = ops.KVCache(*map(place, _rewound_cache(self.k[held], self.v[held], capacity, self.dropped)))
        q, k, v, out = map(place, (self.q, self.k[past:], self.v[past:], unwritten(self.q)))
        position, sight = place(np.array([self.dropped + past])), self.sight
        kept = {"the cache's keys": cache.keys, "the cache's values": cache.values}
        if sight:
            kept["sinks"] = place(sight.sinks)
            sight = Sight(sight.window, kept["sinks"])
        steps = ops.attention_steps(kernel, q, k, v, cache, position, out, threads, {}, sight)
        return BoundCall(steps, (out,), kept)

    def expected(self) -> Expected:
        (tokens, heads, head_size), (cells, kv_heads, _) = self.q.shape, self.k.shape
        out, bound = np.empty(self.q.shape), np.empty(self.q.shape)
        seen, group = seen_cells(tokens, cells, self._window), heads // kv_heads
        sinks = (self.sight or full_sight(heads)).sinks.astype(np.float64)[:, None, None]
        for kv_head in range(kv_heads):
            k, v = (x[:, kv_head].astype(np.float16).astype(np.float64) for x in (self.k, self.v))
            own = slice(kv_head * group, (kv_head + 1) * group)
            q = self.q[:, own].swapaxes(0, 1).astype(np.float64) / math.sqrt(head_size)
            scores = np.where(seen, q @ k.T, -np.inf)
            top = np.maximum(scores.max(axis=2, keepdims=True), sinks[own])
            weights = np.exp(scores - top)
            weights /= weights.sum(axis=2, keepdims=True) + np.exp(sinks[own] - top)
            # A score's rounding is a relative error of its weight, and long sums add theirs.
            largest_terms = (np.abs(q) @ np.abs(k).T).max(axis=2, keepdims=True)
            roundings = 2 * math.sqrt(head_size) * largest_terms + cells / 8
            out[:, own] = (weights @ v).swapaxes(0, 1)
            bound[:, own] = ((TOLERANCE + ROUNDING * roundings) * (weights @ np.abs(v))).swapaxes(0, 1)
            bound[:, own] += NEGLIGIBLE * np.abs(v).max()  # beside a large sink, every weight is
        return [(out, bound)]

    def ggml_graph(self) -> OpGraph:
        k, v = self.k[-self._cells :], self.v[-self._cells :]
        return attention_graph(self.q, k, v, self.sight)

    @property
    def products(self) -> int:
        return 2 * self.q.size * len(self.k)

    @property
    def nbytes(self) -> int:
        return 2 * self._cells * self.k[0].size * np.dtype(np.float16).itemsize

    @property
    def units(self) -> int:
        return self.q.shape[1] * int(seen_cells(len(self.q), len(self.k), self._window).sum())

    @property
    def _window(self) -> int:
        return self.sight.window if self.sight else NO_WINDOW

    @property
    def _cells(self) -> int:
        """That some token sees."""
        return min(len(self.k), self._window + len(self.q) - 1)


def _rewound_cache(k: np.ndarray, v: np.ndarray, capacity: int, position: int) -> ops.KVCache:
    """The cells past the end hold NaN, as those of a cache that was rewound may hold anything."""
    cache = ops.kv_cache(k.shape[1], k.shape[2], capacity)
    for array in cache:
        array.view(np.float16)[...] = np.nan
    append(k, v, cache, np.array([position]), np.arange(k.shape[1]))
    return cache


def random_attention(
    rng: np.random.Generator, tokens: int, cells: int, heads: int, kv_heads: int, head_size: int
) -> Attention:
    k, v = normal(rng, 2, cells, kv_heads, head_size)
    return Attention(normal(rng, tokens, heads, head_size, scale=1.5), k, v)


def _attention_cases(
    rng: np.random.Generator, heads: int, kv_heads: int, head_size: int, deepest: int, prompt: int = 16_500
) -> Iterator[NamedCall]:
    def named(call: Attention, remark: str = "") -> NamedCall:
        (tokens, heads, _), (cells, kv_heads, _) = call.q.shape, call.k.shape
        return f"{remark}{tokens} tokens, {cells} cells, {heads} heads of {head_size} on {kv_heads}", call

    for tokens, cells in _ATTENTION_BATCHES:
        yield named(random_attention(rng, tokens, cells, heads, kv_heads, head_size))
    for tokens in 1, 13:
        call = random_attention(rng, tokens, 200, heads, kv_heads, head_size)
        yield named(replace(call, q=40 * call.q), "scores that overflow exp, ")
        yield named(replace(call, q=-np.abs(20 * call.q), k=np.abs(call.k)), "scores that underflow exp, ")
    # The long ones have few heads, for the sake of time.
    group, deepest, pair = heads // kv_heads, min(deepest, MAX_CELLS), min(2, kv_heads)
    for tokens, cells, few in (
        (WHOLE_BATCH, WHOLE_BATCH + 7, (1, 1)),
        (64, min(deepest, prompt), (1, 1)),
        (13, deepest // 8, (1, 1)),
        (2, deepest // 8, (pair * group, pair)),
        (1, deepest, (group, 1)),
    ):
        call = random_attention(rng, tokens, max(tokens, cells), *few, head_size)
        call.v[[0, -1]] *= 1000  # among so many cells, a lost end would otherwise not show
        yield named(call)


def one_kv_head(shape: Shape) -> Shape:
    return shape[0] // shape[1], 1, *shape[2:]


SPEC = OpSpec(
    # The deepest is past what 16 bits count.
    usual_shapes=((9, 3, 64, 1100), (4, 2, 128, 8200, 4200), (2, 2, 72, 66_000, 2100)),
    cases=_attention_cases,
    ordinary=lambda rng, tokens, *shape, depth: random_attention(rng, tokens, depth + tokens, *shape[:3]),
    raced=("Bonsai-1.7B", (16, 8, 128, 1)),
    words="{} heads on {} KV heads of {}",
    unit="cell of a head",
    has_depth=True,
    streams="the KV cache",
    at_depth=lambda shape, cells: (*shape[:3], max(shape[3], cells)),
    smallest=one_kv_head,
)
