"""The decoder's parts, as their equations. They know nothing of formats or threads."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from bankml.model.choice import Site
from bankml.model.graph import Graph, Norm, Projection
from bankml_kernels.ops.quantised_cache import AnyCache, cache_of
from bankml_kernels.runtime.memory import aligned_zeros


class Mixer(Protocol):
    """The part of a block through which tokens see each other. Its state belongs to the session."""

    def new_state(self, context: int, kv: str) -> Any: ...

    def __call__(self, graph: Graph, x: np.ndarray, state: Any) -> np.ndarray: ...


@dataclass(frozen=True)
class SeparateQKV:
    sharing: Site
    projections: tuple[Projection, ...]

    def __call__(self, graph: Graph, x: np.ndarray) -> list[np.ndarray]:
        return graph.project_each(self.sharing, x, *self.projections)


@dataclass(frozen=True)
class FusedQKV:
    projection: Projection
    rows: dict[str, int]  # of Q, K and V, by the names that they would have on their own

    def __call__(self, graph: Graph, x: np.ndarray) -> list[np.ndarray]:
        (qkv,) = graph.project(x, self.projection)
        return graph.split(qkv, self.rows)


@dataclass(frozen=True)
class Attention:
    kv_heads: int
    head_size: int
    qkv: SeparateQKV | FusedQKV
    attn_output: Projection
    attn_q_norm: Norm | None
    attn_k_norm: Norm | None
    rope: Site | None
    attention: Site

    def new_state(self, context: int, kv: str) -> AnyCache:
        return cache_of(kv, self.kv_heads, self.head_size, context)

    def __call__(self, graph: Graph, x: np.ndarray, state: AnyCache) -> np.ndarray:
        q, k, v = (array.reshape(len(x), -1, self.head_size) for array in self.qkv(graph, x))
        if self.attn_q_norm and self.attn_k_norm:
            q, k = graph.norm(self.attn_q_norm, q), graph.norm(self.attn_k_norm, k)
        if self.rope:
            graph.rotate(self.rope, q, "q")
            graph.rotate(self.rope, k, "k")
        (mixed,) = graph.project(graph.attend(self.attention, q, k, v, state), self.attn_output)
        return mixed


@dataclass(frozen=True, eq=False)
class ShortConvolution:
    """Its state is overwritten by every token, so a session can go back only to a copy of it."""

    in_proj: Projection
    out_proj: Projection
    taps: np.ndarray  # (taps, width), the oldest token's first
    conv: Site

    def new_state(self, context: int, kv: str) -> np.ndarray:
        return aligned_zeros(self.taps[1:].shape, np.float32)

    def __call__(self, graph: Graph, x: np.ndarray, state: np.ndarray) -> np.ndarray:
        (bcx,) = graph.project(x, self.in_proj)
        (mixed,) = graph.project(graph.convolve(self.conv, bcx, self.taps, state), self.out_proj)
        return mixed


@dataclass(frozen=True)
class FeedForward:
    ffn_gate: Projection
    ffn_up: Projection
    ffn_down: Projection
    ffn_gate_up: Site
    swiglu: Site

    def __call__(self, graph: Graph, x: np.ndarray) -> np.ndarray:
        gate, up = graph.project_each(self.ffn_gate_up, x, self.ffn_gate, self.ffn_up)
        (out,) = graph.project(graph.swiglu(self.swiglu, gate, up), self.ffn_down)
        return out


@dataclass(frozen=True)
class Block:
    name: str
    attn_norm: Norm
    mixer: Mixer
    ffn_norm: Norm
    feed_forward: FeedForward

    def __call__(self, graph: Graph, x: np.ndarray, state: Any, outputs: int) -> np.ndarray:
        """Updates `x` in place, and returns its last `outputs` tokens. Earlier ones only reach the state."""
        mixed = self.mixer(graph, graph.norm(self.attn_norm, x), state)
        x = graph.add(f"{self.name}.mixed", x[-outputs:], mixed[-outputs:])
        return graph.add(f"{self.name}.out", x, self.feed_forward(graph, graph.norm(self.ffn_norm, x)))
