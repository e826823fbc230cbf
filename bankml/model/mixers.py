"""The parts of a block through which tokens see each other, as their equations."""

from dataclasses import dataclass

import numpy as np

from bankml.architectures import blocks
from bankml.gguf import format_named
from bankml.model.choice import Site
from bankml.model.graph import Graph, Norm, Projection
from bankml.model.projections import Inputs
from bankml.model.states import Ring, cache_in
from bankml_kernels import ops
from bankml_kernels.ops.cache import ring_cells
from bankml_kernels.ops.gated_delta import gated_delta_steps, gates_step
from bankml_kernels.ops.online_softmax import Sight
from bankml_kernels.ops.quantised_cache import AnyCache, cache_of
from bankml_kernels.ops.ssm_conv import ssm_conv_steps
from bankml_kernels.runtime.memory import aligned_zeros, huge_empty


@dataclass(frozen=True, eq=False, kw_only=True)
class Attention:
    spec: blocks.Attention
    qkv: Inputs  # without V if the keys serve, and only Q counts if the cache is another layer's
    q_norm: Norm | None
    k_norm: Norm | None
    v_norm: Norm | None
    rope: Site | None
    site: Site
    sight: Sight | None
    gate: Site | None
    output: Projection

    def new_state(self, context: int, batch: int, kv: str) -> AnyCache | Ring:
        spec = self.spec
        cells = min(context, ring_cells(spec.window, batch)) if spec.window else context
        cache = cache_of(kv, spec.kv_heads, spec.head_size, cells)
        return Ring(cache, spec.window) if cells < context else cache

    def read_bytes(self, cells: int, kv: str) -> int:
        spec = self.spec
        return format_named(kv).row_bytes(2 * spec.kv_heads * spec.head_size) * min(
            cells, spec.window or cells
        )

    def __call__(self, graph: Graph, x: np.ndarray, state: AnyCache | Ring) -> np.ndarray:
        size = self.spec.head_size
        q, *kv = (array.reshape(len(x), -1, size) for array in self.qkv(graph, x))
        if self.gate:
            halves = dict.fromkeys([f"{self.gate.name}.queries", f"{self.gate.name}.gates"], size)
            q, gate = (
                half.reshape(len(x), -1, size) for half in graph.split(q.reshape(-1, 2 * size), halves)
            )
        q = graph.norm(self.q_norm, q)
        k, v = None, None
        if self.spec.cache_of is None:
            k, v = graph.norm(self.k_norm, kv[0]), graph.norm(self.v_norm, kv[-1])
        if self.rope and self.spec.rope:
            graph.rotate(self.rope, self.spec.rope, q, "q")
            if k is not None:
                graph.rotate(self.rope, self.spec.rope, k, "k")
        mixed = graph.attend(self.site, q, k, v, cache_in(state), self.sight)
        if self.gate:
            mixed = graph.gate(self.gate, gate.reshape(mixed.shape), mixed)
        return graph.project(mixed, self.output)[0]


@dataclass(frozen=True, eq=False)
class ShortConvolution:
    in_proj: Projection
    out_proj: Projection
    taps: np.ndarray  # (taps, width), the oldest token's first
    site: Site

    def new_state(self, context: int, batch: int, kv: str) -> np.ndarray:
        return aligned_zeros(self.taps[1:].shape, np.float32)

    def read_bytes(self, cells: int, kv: str) -> int:
        return 0  # so few that they stay in the processor's cache

    def __call__(self, graph: Graph, x: np.ndarray, state: np.ndarray) -> np.ndarray:
        (bcx,) = graph.project(x, self.in_proj)
        mixed = graph.apply(self.site, ops.convolution_steps, x.shape, bcx, self.taps, state)
        return graph.project(mixed, self.out_proj)[0]


@dataclass(frozen=True, eq=False, kw_only=True)
class GatedDelta:
    """Its state is each head's matrix, and then the convolution's last inputs."""

    spec: blocks.GatedDelta
    qkv_z: Inputs
    beta_alpha: Inputs
    conv: Site
    taps: np.ndarray  # (taps, channels), the oldest token's first
    rates: np.ndarray  # (value heads,), negative
    step_bias: np.ndarray
    site: Site
    norm: Norm
    gate: Site
    output: Projection

    def new_state(self, context: int, batch: int, kv: str) -> np.ndarray:
        return huge_empty(self.read_bytes(0, kv) // 4 + self.taps[1:].size, np.float32)

    def read_bytes(self, cells: int, kv: str) -> int:
        return 4 * self.spec.value_heads * self.spec.head_size**2

    def __call__(self, graph: Graph, x: np.ndarray, state: np.ndarray) -> np.ndarray:
        heads, size = self.spec.value_heads, self.spec.head_size
        matrices, history = np.split(state, [heads * size * size])
        (qkv, z), (beta, decay) = self.qkv_z(graph, x), self.beta_alpha(graph, x)
        history = history.reshape(-1, qkv.shape[1])
        qkv = graph.apply(self.conv, ssm_conv_steps, qkv.shape, qkv, self.taps, history).reshape(
            len(x), -1, size
        )
        gates = gates_step(qkv, decay, beta, self.rates, self.step_bias, graph.norm_epsilon)
        graph.record(f"{self.site.name}.gates", "delta_gates", [gates])
        arguments = qkv, decay, beta, matrices.reshape(heads, size, size)
        recalled = graph.apply(self.site, gated_delta_steps, (len(x), heads, size), *arguments)
        gated = graph.gate(self.gate, z, graph.norm(self.norm, recalled).reshape(z.shape))
        return graph.project(gated, self.output)[0]


# A mixer's state belongs to the session. Its `site` is that of the op that reads the state, and
# `read_bytes` is how much of it the last of so many tokens reads.
Mixer = Attention | ShortConvolution | GatedDelta
