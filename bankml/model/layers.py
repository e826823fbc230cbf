"""A block and its feed-forward half, as their equations. They know nothing of formats or threads."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bankml.architectures import blocks
from bankml.model.choice import Site
from bankml.model.graph import SHARED, Graph, Norm, Projection
from bankml.model.mixers import Mixer
from bankml.model.projections import Inputs
from bankml_kernels.ops.dispatch import shared_step


@dataclass(frozen=True)
class FeedForward:
    """Dense, or every chosen expert's."""

    gate_up: Inputs
    gate: Site
    down: Projection

    def __call__(self, graph: Graph, x: np.ndarray) -> np.ndarray:
        return graph.project(graph.gate(self.gate, *self.gate_up(graph, x)), self.down)[0]


@dataclass(frozen=True, eq=False, kw_only=True)
class Experts:
    spec: blocks.Experts
    router: Projection
    routing: Site
    choice_bias: np.ndarray
    chosen: FeedForward
    shared: tuple[FeedForward, np.ndarray] | None  # with the weights of its gate

    def __call__(self, graph: Graph, x: np.ndarray, routed_by: np.ndarray | None = None) -> np.ndarray:
        (logits,) = graph.project(x if routed_by is None else routed_by, self.router)
        graph.route(self.routing, logits, self.choice_bias, self.spec.is_sigmoid, self.spec.used)
        out = graph.mix(f"{self.routing.name}.mix", self.chosen(graph, x))
        if self.shared:
            expert, gate = self.shared
            graph.record(
                f"{self.routing.name}.shared", SHARED, [shared_step(expert(graph, x), x, gate, out)], out
            )
        return out


@dataclass(frozen=True, kw_only=True)
class DenseAndExperts:
    dense_norm: Norm
    dense: FeedForward
    dense_post_norm: Norm
    experts_norm: Norm
    router_norm: Norm
    experts: Experts
    experts_post_norm: Norm

    def __call__(self, graph: Graph, x: np.ndarray) -> np.ndarray:
        dense = graph.norm(self.dense_post_norm, self.dense(graph, graph.norm(self.dense_norm, x)))
        experts = self.experts(graph, graph.norm(self.experts_norm, x), graph.norm(self.router_norm, x))
        return graph.add(
            f"{self.experts.routing.name}.both", dense, graph.norm(self.experts_post_norm, experts)
        )


@dataclass(frozen=True, kw_only=True)
class PerLayerInput:
    """Gates the block's own embedding of the token by what the block has made of it."""

    columns: slice  # its share of the graph's `per_layer`
    inp_gate: Projection
    gate: Site
    proj: Projection
    post_norm: Norm

    def __call__(self, graph: Graph, x: np.ndarray) -> np.ndarray:
        own = graph.copy(f"{self.gate.name}.own", graph.per_layer[-len(x) :, self.columns])
        gated = graph.gate(self.gate, graph.project(x, self.inp_gate)[0], own)
        return graph.norm(self.post_norm, graph.project(gated, self.proj)[0])


@dataclass(frozen=True, kw_only=True)
class Block:
    name: str
    attn_norm: Norm
    mixer: Mixer
    attn_post_norm: Norm | None
    ffn_norm: Norm | None
    feed_forward: FeedForward | Experts | DenseAndExperts
    ffn_post_norm: Norm | None
    per_layer: PerLayerInput | None
    scale: np.float32 | None
    cache_of: int | None  # the earlier block whose state it reads

    def __call__(self, graph: Graph, x: np.ndarray, state: Any, outputs: int) -> np.ndarray:
        """Updates `x` in place, and returns its last `outputs` tokens. Earlier ones only reach the state."""
        mixed = self.mixer(graph, graph.norm(self.attn_norm, x), state)[-outputs:]
        x = graph.add(f"{self.name}.mixed", x[-outputs:], graph.norm(self.attn_post_norm, mixed))
        fed = self.feed_forward(graph, graph.norm(self.ffn_norm, x))
        graph.add(f"{self.name}.out", x, graph.norm(self.ffn_post_norm, fed))
        if self.per_layer:
            graph.add(f"{self.name}.embedded", x, self.per_layer(graph, x))
        if self.scale is not None:
            graph.scale(f"{self.name}.scaled", x, self.scale)
        return x
