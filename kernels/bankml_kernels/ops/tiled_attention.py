"""Attention as two small matrix products for each tile of the cache, with a vectorised softmax between."""

import math
from collections.abc import Callable
from functools import cache as cached
from functools import partial
from typing import Any

import numpy as np

from bankml_kernels.ops.cache import TILE, strips_of
from bankml_kernels.ops.exponential import softmax_exp
from bankml_kernels.ops.online_softmax import (
    TOP,
    TOTAL,
    Rows,
    Schedule,
    Sight,
    Tile,
    blocks_of,
    clear,
    full_sight,
    product,
    raise_top,
    schedule,
)
from bankml_kernels.ops.quantised_cache import BITS, KV_TYPES, AnyCache, type_of
from bankml_kernels.ops.quantised_products import scores_product, values_product
from bankml_kernels.ops.record import OpKernel
from bankml_kernels.runtime.cpu import LIKES_ONE_STREAM, InstructionSet
from bankml_kernels.runtime.jit import inline
from bankml_kernels.runtime.program import Step
from bankml_kernels.simd import Vec, load, max_lanes, maximum, scratch, splat, store, sum_lanes

PROMPT_ROWS = 6
SCORES = Vec("f32", TILE)
# How the cache is divided when there are few rows. The thread count plays no part, so it changes no bit.
_ENOUGH_ITEMS, _MOST_SPANS, _SHORTEST_SPAN = 128, 16, 2 * TILE


def score_scale(head_size: int) -> np.float32:
    return np.float32(1) / np.sqrt(np.float32(head_size))


def strips_together(lanes: int, rows: int) -> int:
    """The most whose sums leave registers for the operands. On AVX2, three rows of two strips spill one."""
    return next((strips for strips in (4, 2) if rows * strips <= {8: 4, 16: 24}[lanes]), 1)


@inline
def _span_cells(cells: int, spans: int) -> int:
    return max(_SHORTEST_SPAN, -(-cells // (spans * TILE)) * TILE)


@cached
def _weigher(lanes: int) -> Callable[..., np.float32]:
    floats, exp = Vec("f32", lanes), softmax_exp(lanes)

    @inline
    def weigh(scores: np.ndarray, top: np.float32, total: np.float32) -> np.float32:
        sums = splat(floats, 0)
        for i in range(0, TILE, lanes):
            weights = exp(load(floats, scores, i) - top)
            store(scores, i, weights)
            sums += weights
        return total + sum_lanes(sums)

    return weigh


@cached
def tiled_schedule(
    lanes: int, head_size: int, together: int, weigh: Callable[..., np.float32], kv: str = "F16"
) -> Schedule:
    """`weigh(scores, top, total)` turns a row's scores into weights, and returns the new total."""
    strips, scale, floats = strips_together(lanes, together), score_scale(head_size), Vec("f32", lanes)
    streams = 1
    if kv not in BITS and together < PROMPT_ROWS:  # memory binds these, and fewer strips read it in order
        strips, streams = min(strips, 2), 1 if LIKES_ONE_STREAM else 2
    value_strips = math.gcd(strips, strips_of(head_size))
    if kv in BITS:
        add_scores = scores_product(BITS[kv], together, strips, head_size)
        add_values = values_product(BITS[kv], together, value_strips, head_size)
    else:
        add_scores = product(together, strips, head_size, streams)
        add_values = product(together, value_strips, TILE, streams)

    @inline
    def softmax_tile(scores: np.ndarray, start: int, end: int, sums: np.ndarray) -> None:
        if max(0, start) >= min(end, TILE):
            clear(scores)
            return
        for cell in range(start):
            scores[cell] = -np.inf
        for cell in range(end, TILE):
            scores[cell] = -np.inf
        tops = splat(floats, -np.inf)
        for i in range(0, TILE, lanes):
            scaled = load(floats, scores, i) * scale
            store(scores, i, scaled)
            tops = maximum(scaled, tops)
        top, total = max_lanes(tops), sums[TOTAL]
        if top > sums[TOP]:
            total *= raise_top(sums, top)
        sums[TOTAL] = weigh(scores, sums[TOP], total)

    @inline
    def visit(rows: Rows, first: int, tile: Tile) -> None:
        cells = min(TILE, rows.ends[first + together - 1, 0] - tile.cell)
        if cells <= 0 or rows.starts[first, 0] >= tile.cell + TILE:
            return
        scores = scratch(SCORES, together)
        clear(scores)
        add_scores(rows.queries[first:], tile.keys, scores, 0, head_size, cells, tile.values)
        for row in range(together):
            start, end = rows.starts[first + row, 0] - tile.cell, rows.ends[first + row, 0] - tile.cell
            softmax_tile(scores[row], start, end, rows.sums[first + row])
        add_values(scores, tile.values, rows.sums[first:], 0, cells, head_size, tile.next_keys)

    return schedule(head_size, together, visit, _span_cells)


def _rows_together(tokens: int, group: int) -> int:
    """Two shapes for a model, as each is compiled: one for prompts, and one for a lone token's group."""
    if tokens > 1 and tokens * group >= 2 * PROMPT_ROWS:
        return PROMPT_ROWS
    # Each pass over a tile costs about one row more, for converting it.
    return min((1, 2, 3, 4, PROMPT_ROWS), key=lambda rows: -(-group // rows) * (rows + 1))


def _plan(
    lanes: int,
    q: np.ndarray,
    cache: AnyCache,
    position: np.ndarray,
    out: np.ndarray,
    threads: int,
    workspace: dict[Any, Any],
    sight: Sight | None = None,
) -> list[Step]:
    tokens, heads, head_size = q.shape
    together = _rows_together(tokens, heads // cache.keys.shape[1])
    spans = min(_MOST_SPANS, max(1, _ENOUGH_ITEMS // blocks_of(q, cache)))
    chosen = tiled_schedule(lanes, head_size, together, _weigher(lanes), type_of(cache))
    return chosen.steps(q, cache, position, sight or full_sight(heads), out, spans, workspace)


def tiled(op: str, isa: InstructionSet) -> OpKernel:
    order = f"tiles of {TILE} cells, in spans that depend on the depth"
    return OpKernel(f"tiled_{isa.name}", op, None, isa.features, order, partial(_plan, isa.lanes), KV_TYPES)
