"""One layer's keys and values in half precision, laid out for the two products that attention makes.

Cells come in tiles, and a tile in strips that are one vector wide. A strip of keys has a lane for each cell,
and a strip of values a lane for each dimension. Both products then read straight through memory and never
add across lanes. Tiles are outermost, so a shallow context touches only the first pages.
"""

from typing import NamedTuple

import numpy as np

from bankml_kernels.runtime.jit import inline, jit
from bankml_kernels.runtime.memory import huge_empty
from bankml_kernels.simd import Vec, convert, load, scratch, splat, store, sum_lanes, unrolled

TILE, STRIP = 64, 16
MAX_HEAD_SIZE = 1024  # kernels keep some heads on the stack
FLOATS, HALVES = Vec("f32", STRIP), Vec("f16", STRIP)
_FLOAT, _HALF, _BITS = Vec("f32", 1), Vec("f16", 1), Vec("u16", STRIP)


class KVCache(NamedTuple):
    keys: np.ndarray  # f16 bits (tiles, kv_heads, TILE / STRIP, head_size, STRIP cells)
    values: np.ndarray  # f16 bits (tiles, kv_heads, head_size / STRIP, TILE, STRIP dimensions)


def kv_cache(kv_heads: int, head_size: int, capacity: int) -> KVCache:
    """Room for at least `capacity` tokens. Memory is taken from the system as cells are written."""
    if min(kv_heads, head_size, capacity) < 1 or head_size > MAX_HEAD_SIZE:
        raise ValueError(
            f"a cache needs KV heads, a capacity and a head size from 1 to {MAX_HEAD_SIZE}, "
            f"not {kv_heads}, {capacity} and {head_size}"
        )
    return KVCache(*(huge_empty(shape, np.uint16) for shape in shapes(kv_heads, head_size, capacity)))


def ring_cells(window: int, tokens: int) -> int:
    """Enough that a batch of `tokens` writes to no tile in which its first token still sees a cell."""
    return (-(-(window + tokens) // TILE) + 1) * TILE


def shapes(kv_heads: int, head_size: int, capacity: int) -> tuple[tuple[int, ...], ...]:
    outer = -(-capacity // TILE), kv_heads
    return (*outer, TILE // STRIP, head_size, STRIP), (*outer, strips_of(head_size), TILE, STRIP)


def strips_of(head_size: int) -> int:
    return -(-head_size // STRIP)


@inline
def key_at(cache: KVCache, cell: int, kv_head: int, dim: int) -> np.float32:
    """For kernels that need not know the layout."""
    index = cell // TILE, kv_head, cell % TILE // STRIP, dim, cell % STRIP
    return sum_lanes(convert(_FLOAT, load(_HALF, cache.keys, index)))


@inline
def value_at(cache: KVCache, cell: int, kv_head: int, dim: int) -> np.float32:
    index = cell // TILE, kv_head, dim // STRIP, cell % TILE, dim % STRIP
    return sum_lanes(convert(_FLOAT, load(_HALF, cache.values, index)))


@inline
def _write_cell(k: np.ndarray, v: np.ndarray, keys: np.ndarray, values: np.ndarray, cell: int) -> None:
    """Into one head's tile."""
    whole, key_strip, bits = len(k) - len(k) % STRIP, keys[cell // STRIP], scratch(_BITS, 1)
    for dim in range(0, whole, STRIP):
        store(values, (dim // STRIP, cell, 0), convert(HALVES, load(FLOATS, v, dim)))
        store(bits, 0, convert(HALVES, load(FLOATS, k, dim)))
        for lane in unrolled(STRIP):
            key_strip[dim + lane, cell % STRIP] = bits[0, lane]
    for dim in range(whole, len(k)):
        store(values, (dim // STRIP, cell, dim % STRIP), convert(_HALF, splat(_FLOAT, v[dim])))
        store(key_strip, (dim, cell % STRIP), convert(_HALF, splat(_FLOAT, k[dim])))


@jit
def append(k: np.ndarray, v: np.ndarray, cache: KVCache, position: np.ndarray, kv_heads: np.ndarray) -> None:
    """Past its end the cache starts again, as a sliding window needs."""
    for token in range(len(k)):
        tile, cell = divmod((position[0] + token) % (len(cache.keys) * TILE), TILE)
        for head in kv_heads:
            _write_cell(
                k[token, head], v[token, head], cache.keys[tile, head], cache.values[tile, head], cell
            )
