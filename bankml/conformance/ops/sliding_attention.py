"""Attention with a window, sinks or both. A shape is (heads, KV heads, head size, window).

A window of 0 is none.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bankml.conformance.ops.attention import Attention, one_kv_head, random_attention
from bankml.conformance.ops.spec import WHOLE_BATCH, NamedCall, OpSpec, normal
from bankml_kernels.ops.cache import TILE, ring_cells
from bankml_kernels.ops.online_softmax import NO_WINDOW, Sight

_DEEPEST, _DEEPEST_WITHOUT_A_WINDOW = 66_000, 4200


def _sliding(
    rng: np.random.Generator, tokens: int, heads: int, kv_heads: int, head_size: int, window: int, depth: int
) -> Attention:
    """It keeps a tile of the tokens that have left the window, as a ring does."""
    sight = Sight(window or NO_WINDOW, normal(rng, heads, scale=3))
    cells = tokens + min(depth, sight.window + TILE)
    call = random_attention(rng, tokens, cells, heads, kv_heads, head_size)
    return replace(call, sight=sight, dropped=depth + tokens - cells)


def _cases(
    rng: np.random.Generator, heads: int, kv_heads: int, head_size: int, window: int
) -> Iterator[NamedCall]:
    def case(tokens: int, depth: int, few: bool = False) -> tuple[str, Attention]:
        own = (heads // kv_heads if tokens == 1 else 1, 1) if few else (heads, kv_heads)
        call = _sliding(rng, tokens, *own, head_size, window, depth)
        if 0 < window <= depth:  # in a long window, one cell more or less would otherwise not show
            call.v[-tokens - window :][:2] *= 1000
        sees = f"a window of {window}" if window else "no window"
        return f"{tokens} tokens from {depth}, {sees}, {own[0]} heads of {head_size} on {own[1]}", call

    def with_sinks(call: Attention, sinks: np.ndarray) -> Attention:
        return replace(call, sight=Sight(window or NO_WINDOW, np.resize(np.float32(sinks), heads)))

    reach = window or 2 * TILE
    ring = ring_cells(reach, 1)
    # A lone token as its window fills, as the window's start leaves a tile, and as the ring wraps.
    for depth in sorted(
        {0, reach - 1, reach, reach + TILE - 2, reach + TILE - 1, ring - 1, ring, ring + reach}
    ):
        yield case(1, depth)
    for tokens, depth in (2, reach - 1), (5, 0), (13, 2 * ring_cells(reach, 13) - 6), (67, 0):
        yield case(tokens, depth)
    for tokens in 1, 13:
        name, call = case(tokens, reach + 30)
        yield f"no sinks, {name}", with_sinks(call, np.array([-np.inf]))
        yield f"sinks that overflow exp, {name}", with_sinks(call, np.array([200, -200, 20]))
        yield f"scores that overflow exp, {name}", replace(call, q=40 * call.q)
        faint = replace(call, q=-np.abs(20 * call.q), k=np.abs(call.k))
        yield f"scores that underflow exp, and no sinks, {name}", with_sinks(faint, np.array([-np.inf]))
    deepest = _DEEPEST if window else _DEEPEST_WITHOUT_A_WINDOW
    for tokens, depth in (WHOLE_BATCH, 7), (67, deepest), (1, deepest):
        yield case(tokens, depth, few=True)


SPEC = OpSpec(
    usual_shapes=((4, 2, 64, 48), (4, 2, 128, 150), (2, 2, 72, 64), (2, 2, 72, 1), (9, 3, 64, 0)),
    cases=_cases,
    ordinary=_sliding,
    raced=("Gemma 3 4B", (8, 4, 256, 1024)),
    words="{} heads on {} KV heads of {}, window {:,}",
    unit="cell of a head",
    has_depth=True,
    streams="the KV cache",
    smallest=one_kv_head,
)
