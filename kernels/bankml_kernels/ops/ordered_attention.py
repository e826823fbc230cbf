"""Attention in the order of ggml's flash attention, which has three forms.

From 64 tokens it works in tiles, as our fast kernel does. With fewer it goes cell by cell. For a lone
token in a long cache it also gives each thread a span of cells.
"""

import math
from collections.abc import Callable
from functools import cache as cached
from functools import partial
from typing import Any

import numpy as np

from bankml_kernels.matmul.kernel import GGML_ORDER
from bankml_kernels.ops.cache import FLOATS, HALVES, STRIP, TILE, KVCache, strips_of
from bankml_kernels.ops.exponential import ggml_exp
from bankml_kernels.ops.online_softmax import (
    TOP,
    TOTAL,
    Rows,
    Schedule,
    Tile,
    full_sight,
    product,
    raise_top,
    schedule,
)
from bankml_kernels.ops.record import OpKernel
from bankml_kernels.ops.tiled_attention import PROMPT_ROWS, SCORES, score_scale, tiled_schedule
from bankml_kernels.runtime.cpu import InstructionSet
from bankml_kernels.runtime.jit import inline
from bankml_kernels.runtime.program import Step
from bankml_kernels.simd import (
    Vec,
    Vector,
    convert,
    fma,
    load,
    load_repeated,
    prefetch,
    scratch,
    store,
    sum_lanes,
    unrolled,
    vectors,
)

TILED_FROM_TOKENS = 64
# llama.cpp pads the cells in use to a multiple of this. It pads its context alike, so that is never a cap.
CELL_PADDING = 256
SPLIT_FROM_CELLS = 512
_ACCUMULATORS = 4
_DOUBLES = Vec("f64", STRIP)


@inline
def _span_cells(cells: int, threads: int) -> int:
    padded = cells + -cells % CELL_PADDING
    return -(-padded // threads) if padded >= SPLIT_FROM_CELLS else padded


@cached
def _weigher(lanes: int) -> Callable[..., np.float32]:
    floats, exp = Vec("f32", lanes), ggml_exp(lanes)

    @inline
    def weigh(scores: np.ndarray, top: np.float32, total: np.float32) -> np.float32:
        added = 0.0
        for i in range(0, TILE, lanes):
            weights = exp(load(floats, scores, i) - top)
            store(scores, i, weights)
            added += sum_lanes(weights)
        return np.float32(total + added)

    return weigh


def _dot(lanes: int, head_size: int) -> Callable[..., Vector]:
    """ggml_vec_dot_f16_f32 for a strip of cells at once. Each of ggml's lanes is one of our vectors."""
    registers, folds = head_size // lanes, lanes.bit_length() - 1
    in_turn = registers - registers % _ACCUMULATORS  # any after these all go to the first accumulator

    @inline
    def lane_sum(query: np.ndarray, keys: np.ndarray, lane: int, upcoming: np.ndarray) -> Vector:
        sums = vectors(FLOATS, _ACCUMULATORS)
        for i in unrolled(registers):
            dim, slot = i * lanes + lane, i % _ACCUMULATORS if i < in_turn else 0
            key = convert(FLOATS, load(HALVES, keys, dim * STRIP))
            sums[slot] = fma(key, load_repeated(FLOATS, query, dim, 4), sums[slot])
            if i % 2 == 0:
                prefetch(upcoming, (lane * registers + i) * STRIP)
        return (sums[0] + sums[1]) + (sums[2] + sums[3])

    @inline
    def dot(query: np.ndarray, keys: np.ndarray, upcoming: np.ndarray) -> Vector:
        sums = scratch(FLOATS, lanes)
        for lane in range(lanes):
            store(sums, (lane, 0), lane_sum(query, keys, lane, upcoming))
        for fold in unrolled(folds):
            half = lanes >> fold + 1
            for lane in range(half):
                store(sums, (lane, 0), load(FLOATS, sums, (lane, 0)) + load(FLOATS, sums, (lane + half, 0)))
        total = convert(_DOUBLES, load(FLOATS, sums, (0, 0)))
        for dim in range(registers * lanes, head_size):
            total += convert(_DOUBLES, convert(FLOATS, load(HALVES, keys, dim * STRIP)) * query[dim])
        return convert(FLOATS, total)

    return dot


@cached
def _cell_by_cell(lanes: int, head_size: int) -> Schedule:
    dot, scale, strips = _dot(lanes, head_size), score_scale(head_size), strips_of(head_size)
    add_values = product(1, math.gcd(strips, lanes // 2), TILE)

    @inline
    def visit(rows: Rows, row: int, tile: Tile) -> None:
        query, sums, scores = rows.queries[row], rows.sums[row], scratch(SCORES, 1)
        cell, end = tile.start, min(TILE, rows.ends[row, 0] - tile.cell)
        for strip in range(cell // STRIP, -(-end // STRIP)):
            store(scores, strip * STRIP, dot(query, tile.keys[strip], tile.next_keys[strip]) * scale)
        # Between one largest score and the next nothing is rescaled, so such a run is one product.
        while cell < end:
            start, total = cell, sums[TOTAL]
            if scores[0, cell] > sums[TOP]:
                total = fma(total, raise_top(sums, scores[0, cell]), np.float32(1))
                scores[0, cell] = 1
                cell += 1
            top = sums[TOP]
            while cell < end and not scores[0, cell] > top:
                scores[0, cell] = np.exp(scores[0, cell] - top)
                total += scores[0, cell]
                cell += 1
            sums[TOTAL] = total
            add_values(scores, tile.values, rows.sums[row:], start, cell, head_size, tile.next_values)

    return schedule(head_size, 1, visit, _span_cells)


def _plan(
    lanes: int,
    q: np.ndarray,
    cache: KVCache,
    position: np.ndarray,
    out: np.ndarray,
    threads: int,
    workspace: dict[Any, Any],
) -> list[Step]:
    tokens, heads, head_size = q.shape
    if tokens >= TILED_FROM_TOKENS:
        form = tiled_schedule(lanes, head_size, PROMPT_ROWS, _weigher(lanes))
    else:
        form = _cell_by_cell(lanes, head_size)
    return form.steps(q, cache, position, full_sight(heads), out, threads if tokens == 1 else 1, workspace)


def ordered(isa: InstructionSet) -> OpKernel:
    return OpKernel(
        f"ordered_{isa.name}", "attention", None, isa.features, GGML_ORDER, partial(_plan, isa.lanes)
    )
