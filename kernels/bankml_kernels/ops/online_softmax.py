"""The walk that every tuned attention kernel shares, and the small product at its heart.

A row is one query head of one token. An item of work is a block of the rows that share a KV head, over one
span of the cache. It visits the span tile by tile, so a tile comes from memory once for those rows. Each row
keeps its largest score so far, and sums weighted relative to that. A second step merges a row's spans.
Items of few rows take each tile together, as neighbouring KV heads are neighbours in memory.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bankml_kernels.ops.cache import FLOATS, HALVES, STRIP, TILE, KVCache, strips_of
from bankml_kernels.ops.quantised_cache import AnyCache
from bankml_kernels.ops.record import grain_of
from bankml_kernels.runtime.jit import inline, jit
from bankml_kernels.runtime.memory import CACHE_LINE, aligned_zeros, reused
from bankml_kernels.runtime.program import Split, Step
from bankml_kernels.simd import (
    Vec,
    convert,
    fma,
    load,
    load_repeated,
    prefetch,
    scratch,
    splat,
    store,
    unrolled,
)

BLOCK_ROWS = 24
NO_WINDOW = 1 << 40
_ONE = np.float32(1)
_LINE = CACHE_LINE // 2  # in halves


class Sight(NamedTuple):
    window: int  # how many cells a token sees, its own included
    sinks: np.ndarray  # float32 (heads,): the score of one more cell, whose value is zero. -inf for none.


def full_sight(heads: int) -> Sight:
    return Sight(NO_WINDOW, np.full(heads, -np.inf, np.float32))


class Rows(NamedTuple):
    """A block's state, on the stack. `width` is the head size in whole strips."""

    queries: np.ndarray  # (rows, width)
    sums: np.ndarray  # (rows, width + STRIP): the weighted values, then at TOP and TOTAL as below
    starts: np.ndarray  # (rows, 1): the first cell that the row sees
    ends: np.ndarray  # (rows, 1): and the first after that which it does not


class Tile(NamedTuple):
    keys: np.ndarray
    values: np.ndarray
    next_keys: np.ndarray  # to prefetch
    next_values: np.ndarray
    cell: int  # its first cell
    start: int  # the first of its cells that is in the span, counted from `cell`


# Where a row of sums keeps its largest score, and the sum of its weights.
TOP, TOTAL = -2, -1


@dataclass(frozen=True)
class Schedule:
    attend: Callable[..., None]
    merge: Callable[..., None]

    def steps(
        self,
        q: np.ndarray,
        cache: AnyCache,
        position: np.ndarray,
        sight: Sight,
        out: np.ndarray,
        spans: int,
        workspace: dict[Any, Any],
    ) -> list[Step]:
        tokens, heads, head_size = q.shape
        items = np.arange(spans * blocks_of(q, cache))
        shape = tokens * heads * (spans > 1), spans, STRIP * (strips_of(head_size) + 1)
        partial = reused(workspace, "attention spans", aligned_zeros, shape, np.float32)
        attend = Step(self.attend, (q, cache, position, sight, Split(items), partial, out))
        merged = Split(partial), position, sight.window, tokens, Split(out.reshape(-1, head_size))
        return [attend, Step(self.merge, merged, grain_of(4 * head_size))] if spans > 1 else [attend]


def blocks_of(q: np.ndarray, cache: AnyCache) -> int:
    kv_heads = cache.keys.shape[1]
    return int(kv_heads * -(-q.shape[0] * q.shape[1] // kv_heads // BLOCK_ROWS))


def product(rows: int, strips: int, depth: int, streams: int = 1) -> Callable[..., None]:
    """For `b` in strips of (depth, STRIP). A block of `rows` by `strips` of the result stays in registers."""
    registers, many = rows * strips, streams > 1

    @inline
    def add_product(
        a: np.ndarray, b: np.ndarray, c: np.ndarray, start: int, end: int, columns: int, upcoming: np.ndarray
    ) -> None:
        """c[:rows, :columns] += a[:rows, start:end] @ b[start:end], term by term. Fetches `upcoming`."""
        sums, part = scratch(FLOATS, registers), upcoming.size // streams
        for column in range(0, columns, strips * STRIP):
            for i in unrolled(registers):
                store(sums, (i, 0), load(FLOATS, c, (i % rows, column + i // rows * STRIP)))
            for term in range(start, end):
                for strip in unrolled(strips):
                    if strip % 2 == 0:  # a line at a time, from each stream's part in turn
                        ahead = column * depth + (term * strips + strip) * STRIP
                        line = ahead // _LINE
                        prefetch(upcoming, line % streams * part + line // streams * _LINE if many else ahead)
                    at = (column + strip * STRIP) * depth + term * STRIP
                    right = convert(FLOATS, load(HALVES, b, at))
                    for row in unrolled(rows):
                        slot, left = (strip * rows + row, 0), load_repeated(FLOATS, a, (row, term), 4)
                        store(sums, slot, fma(left, right, load(FLOATS, sums, slot)))
            for i in unrolled(registers):
                store(c, (i % rows, column + i // rows * STRIP), load(FLOATS, sums, (i, 0)))

    return add_product


@inline
def clear(values: np.ndarray) -> None:
    for i in range(0, values.size, STRIP):
        store(values, i, splat(FLOATS, 0))


@inline
def raise_top(sums: np.ndarray, score: np.float32) -> np.float32:
    """Makes a row's weighted values relative to a larger score. The caller applies the factor to TOTAL."""
    factor = np.exp(sums[TOP] - score)
    for i in range(0, len(sums) - STRIP, STRIP):
        store(sums, i, load(FLOATS, sums, i) * factor)
    sums[TOP] = score
    return factor


@inline
def _scale(values: np.ndarray, factor: np.float32, out: np.ndarray, count: int) -> None:
    whole = count - count % STRIP
    for i in range(0, whole, STRIP):
        store(out, i, load(FLOATS, values, i) * factor)
    for i in range(whole, count):
        out[i] = values[i] * factor


@inline
def _first_seen(position: int, window: int) -> int:
    """The start of the first tile that a batch reads."""
    return max(0, position + 1 - window) // TILE * TILE


def _merger(head_size: int, span_cells: Callable[..., int]) -> Callable[..., None]:
    width = STRIP * strips_of(head_size)
    head = Vec("f32", width)

    @jit
    def merge(partial: np.ndarray, position: np.ndarray, window: int, tokens: int, out: np.ndarray) -> None:
        cells, sums = position[0] + tokens - _first_seen(position[0], window), scratch(head, 1)[0]
        spans = -(-cells // span_cells(cells, partial.shape[1]))
        for row in range(len(out)):
            top, total = np.float32(-np.inf), np.float32(0)
            clear(sums)
            for span in range(spans):
                part = partial[row, span]
                if part[TOTAL] == 0:
                    continue
                new_top = max(top, part[TOP])
                old, new = np.exp(top - new_top), np.exp(part[TOP] - new_top)
                for i in range(0, width, STRIP):
                    store(
                        sums, i, fma(load(FLOATS, sums, i), splat(FLOATS, old), load(FLOATS, part, i) * new)
                    )
                top, total = new_top, fma(total, old, part[TOTAL] * new)
            _scale(sums, _ONE / total, out[row], head_size)

    return merge


def schedule(
    head_size: int, together: int, visit: Callable[..., None], span_cells: Callable[..., int]
) -> Schedule:
    """`visit(rows, first, tile)` takes `together` rows through a tile. `span_cells` gives a length."""
    width = STRIP * strips_of(head_size)
    query, row_sums, end_cell = Vec("f32", width), Vec("f32", width + STRIP), Vec("i64", 1)

    @inline
    def walk_span(
        rows: Rows, count: int, cache: KVCache, head: int, heads: int, start: int, last: int
    ) -> None:
        """So many KV heads from `head` on, each with the next `count` rows. The batch ends in tile `last`."""
        (tiles, kv_heads), first_tile = cache.keys.shape[:2], max(start, rows.starts[0, 0]) // TILE
        end = -(-rows.ends[count - 1, 0] // TILE)
        for index in range(first_tile, end):
            for own in range(heads):
                at, ahead = (index % tiles, head + own), (min(index + 1, last) % tiles, head)
                if own + 1 < heads:
                    ahead = at[0], at[1] + 1
                elif index + 1 == end:  # to what the next item takes first
                    ahead = (first_tile % tiles, at[1] + 1) if at[1] + 1 < kv_heads else (ahead[0], 0)
                cell = index * TILE
                tile = Tile(
                    cache.keys[at],
                    cache.values[at],
                    cache.keys[ahead],
                    cache.values[ahead],
                    cell,
                    max(0, start - cell),
                )
                for first in range(own * count, (own + 1) * count, together):
                    visit(rows, first, tile)

    @jit
    def attend(
        q: np.ndarray,
        cache: KVCache,
        position: np.ndarray,
        sight: Sight,
        items: np.ndarray,
        partial: np.ndarray,
        out: np.ndarray,
    ) -> None:
        """Items count by span, KV head and block. Those of the spans in use are spread over all of them."""
        starts, ends = scratch(end_cell, BLOCK_ROWS), scratch(end_cell, BLOCK_ROWS)
        rows = Rows(scratch(query, BLOCK_ROWS), scratch(row_sums, BLOCK_ROWS), starts, ends)
        (tokens, heads, _), spans, kv_heads = q.shape, partial.shape[1], cache.keys.shape[1]
        group, cells = heads // kv_heads, position[0] + tokens
        base, blocks = _first_seen(position[0], sight.window), -(-tokens * group // BLOCK_ROWS)
        length = span_cells(cells - base, spans)
        used = -(-(cells - base) // length)
        item, end = items[0] * used // spans, (items[-1] + 1) * used // spans
        while item < end:
            span, kv_head, first = (
                item // blocks // kv_heads,
                item // blocks % kv_heads,
                item % blocks * BLOCK_ROWS,
            )
            start, count = base + span * length, min(BLOCK_ROWS, tokens * group - first)
            padded = count + -count % together  # the last row fills any spare places
            joined = min(end - item, kv_heads - kv_head, BLOCK_ROWS // padded) if blocks == 1 else 1
            for row in range(joined * padded):
                token, member = divmod(first + min(row % padded, count - 1), group)
                head = (kv_head + row // padded) * group + member
                _scale(q[token, head], _ONE, rows.queries[row], head_size)
                clear(rows.sums[row])
                sink = np.float32(-np.inf) if span else sight.sinks[head]
                rows.sums[row, TOP], rows.sums[row, TOTAL] = sink, sink > -np.inf
                rows.starts[row, 0] = position[0] + token + 1 - sight.window
                rows.ends[row, 0] = min(position[0] + token + 1, start + length)
            walk_span(rows, padded, cache, kv_head, joined, start, (cells - 1) // TILE)
            for row in range(joined * count):
                token, member = divmod(first + row % count, group)
                sums, head = (
                    rows.sums[row // count * padded + row % count],
                    (kv_head + row // count) * group + member,
                )
                if spans > 1:
                    _scale(sums, _ONE, partial[token * heads + head, span], len(sums))
                else:
                    _scale(sums, _ONE / sums[TOTAL], out[token, head], head_size)
            item += joined

    return Schedule(attend, _merger(head_size, span_cells))
