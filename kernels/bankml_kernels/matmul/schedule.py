"""The loops around a kernel: the order in which tiles, blocks and tokens are visited.

A tuned kernel supplies only `add_block(weights, at, x, block, blocks, sums, slot)`. That multiplies the
block of a tile that starts at byte `at` by block `block` of `x`, and adds to `sums` from `slot` on.
Where it takes several tokens, theirs are `blocks` apart in `x`, and each has the next of `sums`.
A tile may end in bytes of its own, fewer than a block's, which these loops pass over.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from bankml_kernels.runtime.cpu import LIKES_ONE_STREAM
from bankml_kernels.runtime.jit import inline, jit
from bankml_kernels.runtime.memory import CACHE_LINE
from bankml_kernels.simd import Vec, Vectors, prefetch, store, unrolled, vectors
from bankml_kernels.simd.records import row_of

PANEL_BYTES = 192 << 10  # of weights: they stay in the level-2 cache while the tokens pass
_TOKENS_A_PASS = 64  # their prepared activations stay in cache while the weights pass


class Schedule(NamedTuple):
    """Most cores read several streams faster than one, so that many distant tiles are walked side by side."""

    streams: int
    prefetch_bytes: int


def for_this_core(usual: Schedule, block_bytes: int = 0) -> Schedule:
    return Schedule(1, 4096 + block_bytes) if LIKES_ONE_STREAM else usual


# The busier a kernel is, the further ahead it must ask. Other cores like others: see `variants_of`.
COMPUTE_HEAVY, MEMORY_HEAVY = for_this_core(Schedule(2, 4096)), for_this_core(Schedule(2, 512))
WIDE = for_this_core(Schedule(4, 512))  # best on Zen 3 for Q4_0 and Q8_0


@cache
def prefetcher(nbytes: int) -> Callable[..., None]:
    @inline
    def prefetch_span(weights: np.ndarray, at: int) -> None:
        for line in unrolled((nbytes + CACHE_LINE - 1) // CACHE_LINE):
            prefetch(weights, at + CACHE_LINE * line)

    return prefetch_span


@inline
def fold(sums: Vectors, slot: int, count: int) -> None:
    """Adds the second half to the first until one sum is left, as `sum_lanes` does across a register."""
    while count > 1:
        count //= 2
        for row in range(slot, slot + count):
            sums[row] += sums[row + count]


def streamed_matvec(
    add_block: Callable[..., None], rows: int, block_bytes: int, schedule: Schedule, sums_a_row: int = 1
) -> Callable[..., None]:
    floats, slots, (streams, ahead) = Vec("f32", rows), schedule.streams * sums_a_row, schedule
    prefetch_block = prefetcher(block_bytes)

    @jit
    def matvec(weights: np.ndarray, x: Any, out: np.ndarray) -> None:
        blocks, apart = weights.shape[1] // block_bytes, (len(weights) + streams - 1) // streams
        for first in range(apart):
            count, sums = (len(weights) - first + apart - 1) // apart, vectors(floats, slots)
            for block in range(blocks):
                for stream in range(count):
                    at = (first + apart * stream) * weights.shape[1] + block * block_bytes
                    if ahead:
                        prefetch_block(weights, at + ahead)
                    add_block(weights, at, x, block, blocks, sums, sums_a_row * stream)
            for stream in range(count):
                fold(sums, sums_a_row * stream, sums_a_row)
                store(out, rows * (first + apart * stream), sums[sums_a_row * stream])

    return matvec


def fewer_together(together: int) -> int:
    """How many of the tokens that fill no group go at once. A lone one is slow, and each size is compiled."""
    return 4 if together > 4 else 1


@inline
def group_ends(tokens: int, together: int, few: int) -> tuple[int, int]:
    """Where the whole groups end, and the smaller ones. Eight tokens are two fours, not six and two ones."""
    grouped = tokens - tokens % together
    if grouped and together % few and tokens % together % few > 1:
        grouped -= together
    return grouped, tokens - (tokens - grouped) % few


def grouped_matmul(product_for: Callable[[int], Callable[..., None]], together: int) -> Callable[..., None]:
    """`product_for(n)` is as `tile_product` gives it, for n tokens at a time."""
    few, product_for = fewer_together(together), cache(product_for)
    many_tokens, few_tokens, one_token = map(product_for, (together, few, 1))
    a_pass = _TOKENS_A_PASS - _TOKENS_A_PASS % -together

    @jit
    def matmul(weights: np.ndarray, x: Any, out: np.ndarray) -> None:
        for first in range(0, len(out), a_pass):
            tokens = min(a_pass, len(out) - first)
            grouped, rest = group_ends(tokens, together, few)
            for tile in range(len(weights)):
                for token in range(0, grouped, together):
                    many_tokens(weights, tile, x, first + token, token == 0, out)
                for token in range(grouped, rest, few):
                    few_tokens(weights, tile, x, first + token, token == 0, out)
                for token in range(rest, tokens * (few > 1)):
                    one_token(weights, tile, x, first + token, token == 0, out)

    return matmul


def tile_product(
    add_block_for: Callable[[int], Callable[..., None]],
    rows: int,
    block_bytes: int,
    tokens: int,
    once: bool = False,
) -> Callable[..., None]:
    """Prefetches the next tile. With `once`, only the group that `leads` its pass does."""
    floats, prefetch_block, add_block = Vec("f32", rows), prefetcher(block_bytes), add_block_for(tokens)

    @inline
    def product(weights: np.ndarray, tile: int, x: Any, first: int, leads: bool, out: np.ndarray) -> None:
        blocks, sums = weights.shape[1] // block_bytes, vectors(floats, tokens)
        for block in range(blocks):
            at = tile * weights.shape[1] + block * block_bytes
            if leads or not once:
                prefetch_block(weights, at + weights.shape[1])
            add_block(weights, at, x, first * blocks + block, blocks, sums, 0)
        for token in unrolled(tokens):
            store(out, (first + token, rows * tile), sums[token])

    return product


@cache
def each_token(matvec: Callable[..., None]) -> Callable[..., None]:
    """A matmul made of a matvec."""

    @jit
    def matmul(weights: np.ndarray, x: Any, out: np.ndarray) -> None:
        tokens, tile_rows = len(out), out.shape[1] // len(weights)
        panel = max(1, PANEL_BYTES // weights.strides[0])
        for first in range(0, tokens, _TOKENS_A_PASS):
            for tile in range(0, len(weights), panel):
                for token in range(first, min(tokens, first + _TOKENS_A_PASS)):
                    rows = row_of(out, token)[tile * tile_rows : (tile + panel) * tile_rows]
                    matvec(weights[tile : tile + panel], row_of(x, token), rows)

    return matmul
