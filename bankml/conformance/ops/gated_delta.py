"""The gated delta rule. A shape is (key heads, value heads, head size)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from bankml.conformance.ops.calls import (
    NEGLIGIBLE,
    TOLERANCE,
    BoundCall,
    Expected,
    OpCall,
    Place,
    unwritten,
)
from bankml.conformance.ops.spec import WHOLE_BATCH, NamedCall, OpSpec, normal
from bankml.reference.ggml_ops import OpGraph, gated_delta_graph
from bankml_kernels.ops import OpKernel
from bankml_kernels.ops.gated_delta import gated_delta_steps

# Around the ends of chunks of 16 and of 64, and where a kernel is likely to start using them.
_BATCHES = 1, 2, 7, 8, 16, 17, 33, 67
_MOST_UPDATES = 1 << 23  # of a state's values in one case, so that a larger one has fewer heads


@dataclass(frozen=True)
class GatedDelta(OpCall):
    qkv: np.ndarray
    decay: np.ndarray
    beta: np.ndarray
    state: np.ndarray
    axes = "token", "head", "column"
    state_axes = "head", "row", "column"

    def parts(self) -> list[np.ndarray]:
        """Views of the queries, the keys and the values."""
        key_heads = (self.qkv.shape[1] - len(self.state)) // 2
        return np.split(self.qkv, [key_heads, 2 * key_heads], axis=1)

    def bind(self, kernel: OpKernel, place: Place, threads: int) -> BoundCall:
        qkv, decay, beta, state = map(place, (self.qkv, self.decay, self.beta, self.state))
        out = place(unwritten(self.parts()[2]))
        steps = gated_delta_steps(kernel, qkv, decay, beta, state, out)
        return BoundCall(steps, (out, state), {"qkv": qkv, "decay": decay, "beta": beta})

    def expected(self) -> Expected:
        """With a key of unit length, an update lengthens no column's error, and the decay shortens it.

        So the bound is on a column's length. Each token's roundings are its own, and add as squares.
        """
        q, k, v = (part.astype(np.float64) for part in self.parts())
        q, k = (x[:, np.arange(v.shape[1]) % x.shape[1], None] for x in (q, k))  # (tokens, heads, 1, size)
        state, out, bound = self.state.astype(np.float64), np.empty(v.shape), np.empty(v.shape)
        rounded, dropped = np.zeros(v.shape[1:]), NEGLIGIBLE * max(np.abs(state).max(), np.abs(v).max())
        for token, (decay, beta) in enumerate(zip(self.decay[..., None], self.beta[..., None], strict=True)):
            state *= decay[..., None]
            lengths = np.sqrt(np.einsum("hrc,hrc->hc", state, state))
            rounded = np.hypot(decay * rounded, lengths + beta * np.abs(v[token]))
            state += k[token].swapaxes(1, 2) * (beta * (v[token] - (k[token] @ state)[:, 0]))[:, None]
            error = TOLERANCE / 4 * rounded + len(state[0]) * dropped
            out[token], bound[token] = (q[token] @ state)[:, 0], np.linalg.norm(q[token], axis=2) * error
        return [(out, bound), (state, error[:, None])]

    def ggml_graph(self) -> OpGraph:
        q, k, v = self.parts()
        return gated_delta_graph(q, k, v, self.decay, self.beta, self.state)

    @property
    def products(self) -> int:
        return 20 * self.units

    @property
    def units(self) -> int:
        return len(self.qkv) * self.state.size


def _gated_delta(rng: np.random.Generator, tokens: int, key_heads: int, heads: int, size: int) -> GatedDelta:
    """Queries and keys have the lengths that the model gives them."""
    qkv = normal(rng, tokens, 2 * key_heads + heads, size)
    qkv[:, : 2 * key_heads] /= np.linalg.norm(qkv[:, : 2 * key_heads], axis=2, keepdims=True)
    qkv[:, :key_heads] /= np.float32(math.sqrt(size))
    forgotten, beta = rng.random((2, tokens, heads), np.float32)
    return GatedDelta(qkv, 1 - forgotten / 5, beta, normal(rng, heads, size, size, scale=0.3))


def _cases(rng: np.random.Generator, key_heads: int, heads: int, size: int) -> Iterator[NamedCall]:
    def case(tokens: int) -> tuple[str, GatedDelta]:
        fewer = (key_heads, heads), (min(2, key_heads), min(2, key_heads) * heads // key_heads), (1, 1)
        own = next((pair for pair in fewer if tokens * pair[1] * size**2 <= _MOST_UPDATES), (1, 1))
        return f"{tokens} tokens, {own[1]} heads of {size} on {own[0]}", _gated_delta(rng, tokens, *own, size)

    yield from map(case, _BATCHES)
    for tokens in 3, 35:
        name, call = case(tokens)
        yield f"an empty state, {name}", replace(call, state=np.zeros_like(call.state))
        # A running product of these underflows, and one that is divided by gives NaN.
        strong = rng.choice(np.array([0, 1e-19, 1e-6, 1e-3, 0.5, 1], np.float32), call.decay.shape)
        yield f"strong decay, {name}", replace(call, decay=strong)
        yield f"betas of 0 and 1, {name}", replace(call, beta=call.beta.round())
        name, call = case(tokens)
        call.parts()[1][1:] = call.parts()[1][0]
        call.parts()[2][1] *= 1000
        yield f"one key throughout, and an outlier, {name}", call
    name, call = case(WHOLE_BATCH)
    yield f"weak decay, {name}", replace(call, decay=1 - (1 - call.decay) / 1000)


SPEC = OpSpec(
    usual_shapes=((2, 6, 16), (3, 3, 48), (2, 4, 128), (1, 1, 256)),
    cases=_cases,
    ordinary=_gated_delta,
    raced=("Qwen3.5-4B", (16, 32, 128)),
    words="{1} value heads on {0} key heads of {2}",
    unit="value of the state",
    streams="the state",
    smallest=lambda shape: (1, 1, shape[2]),
)
