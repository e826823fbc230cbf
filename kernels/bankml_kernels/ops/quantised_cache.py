"""One layer's keys and values as Q8_0 or Q4_0: ggml's blocks and rounding, in the tiles of `cache`.

A head's tile is its codes, in the same strips as halves would be, and then an f16 scale for each block and
cell. In Q4_0, two neighbouring terms of a product share a byte, the even one lowest. Codes are signed.

As in llama.cpp, heads of a multiple of 64 values are first rotated by a Hadamard matrix, which spreads an
outlier over its neighbours and changes no dot product.
"""

from collections.abc import Callable
from functools import cache as cached
from typing import Any, NamedTuple

import numpy as np

from bankml_kernels.ops.cache import FLOATS, STRIP, TILE, KVCache, kv_cache
from bankml_kernels.ops.hadamard import rotate
from bankml_kernels.runtime.jit import inline, jit
from bankml_kernels.runtime.memory import huge_empty
from bankml_kernels.simd import (
    Vec,
    absolute,
    convert,
    load,
    max_lanes,
    maximum,
    scratch,
    select,
    splat,
    store,
    unrolled,
)

BLOCK = 32
BITS = {"Q8_0": 8, "Q4_0": 4}
KV_TYPES = "F16", *BITS
INTS, CODES = Vec("i32", STRIP), Vec("i8", STRIP)
_FLOAT, _HALF = Vec("f32", 1), Vec("f16", 1)
_SMALLEST_ROTATION = 64
_JUST_BELOW_HALF = np.nextafter(np.float32(0.5), np.float32(0))


class QuantisedCache(NamedTuple):
    keys: np.ndarray  # int8 (tiles, kv_heads, bytes of a tile)
    values: np.ndarray
    bits: int


AnyCache = KVCache | QuantisedCache


def cache_of(kv: str, kv_heads: int, head_size: int, capacity: int) -> AnyCache:
    halves = kv_cache(kv_heads, head_size, 1 if kv in BITS else capacity)  # which checks the sizes
    if kv not in BITS:
        return halves
    if head_size % BLOCK:
        raise ValueError(f"a {kv} cache needs heads of a multiple of {BLOCK} values, not {head_size}")
    shape = shape_of(BITS[kv], kv_heads, head_size, capacity)
    return QuantisedCache(huge_empty(shape, np.int8), huge_empty(shape, np.int8), BITS[kv])


def type_of(cache: AnyCache) -> str:
    return f"Q{cache.bits}_0" if isinstance(cache, QuantisedCache) else "F16"


def shape_of(bits: int, kv_heads: int, head_size: int, capacity: int) -> tuple[int, ...]:
    return -(-capacity // TILE), kv_heads, code_bytes(bits, head_size) + 2 * TILE * head_size // BLOCK


def code_bytes(bits: int, head_size: int) -> int:
    """Of a tile. The scales follow, as (blocks, cells)."""
    return TILE * head_size * bits // 8


def fill_cache(cache: AnyCache, halves: np.ndarray) -> None:
    """For timing: keys and values of about the size of these f16 bits."""
    for array in cache[:2]:
        array[...] = np.resize(halves.view(array.dtype), array.shape)
        if isinstance(cache, QuantisedCache):
            codes = array.shape[-1] * 2 * cache.bits // (2 * cache.bits + 1)
            array[..., codes:].view(np.float16)[...] = 2.0 ** (2 - cache.bits)


def rotation_sizes(head_size: int) -> tuple[int, int]:
    """Of keys and of values, as llama.cpp chooses them. 1 is no rotation."""
    if head_size % _SMALLEST_ROTATION:
        return 1, 1
    return head_size & -head_size, _SMALLEST_ROTATION


@cached
def _rotator(head_size: int, size: int) -> Callable[..., None]:
    scale = np.float32(size**-0.5)

    @inline
    def rotate_head(x: np.ndarray, out: np.ndarray) -> None:
        """Its own inverse. `out` may be `x`."""
        if size > 1:
            rotate(x, out, head_size, size, scale)
            return
        for at in range(0, head_size, STRIP):
            store(out, at, load(FLOATS, x, at))

    return rotate_head


@cached
def rotation(head_size: int, size: int) -> Callable[..., None]:
    rotate_head = _rotator(head_size, size)

    @jit
    def rotate_rows(x: np.ndarray, out: np.ndarray) -> None:
        for row in range(len(x)):
            rotate_head(x[row], out[row])

    return rotate_rows


@cached
def _block_quantiser(bits: int) -> Callable[..., np.float32]:
    @inline
    def quantise_block(x: np.ndarray, at: int, codes: np.ndarray) -> np.float32:
        """Writes the block's codes as (2, STRIP), and returns its scale."""
        front, back = load(FLOATS, x, at), load(FLOATS, x, at + STRIP)
        largest = max_lanes(maximum(absolute(front), absolute(back)))
        if bits == 8:
            scale = largest / np.float32(127)
        else:  # the largest magnitude becomes -8, whatever its sign
            scale = largest / np.float32(-8 if max_lanes(maximum(front, back)) == largest else 8)
        inverse = np.float32(1) / scale if abs(scale) > 1e-30 else np.float32(0)
        for half in unrolled(2):
            scaled = load(FLOATS, x, at + half * STRIP) * inverse
            if bits == 8:
                away = select(scaled < 0, splat(FLOATS, -_JUST_BELOW_HALF), splat(FLOATS, _JUST_BELOW_HALF))
                whole = convert(INTS, scaled + away)
            else:
                whole = convert(INTS, scaled + np.float32(8.5)) - 8
                whole = select(whole > 7, splat(INTS, 7), whole)
            store(codes, (half, 0), convert(CODES, whole))
        return scale

    return quantise_block


@cached
def appender(bits: int, head_size: int) -> Callable[..., None]:
    """As `cache.append`."""
    rotate_key, rotate_value = (_rotator(head_size, size) for size in rotation_sizes(head_size))
    quantise_block, head, each = _block_quantiser(bits), Vec("f32", head_size), 8 // bits
    scales = code_bytes(bits, head_size)

    @inline
    def write_key(x: np.ndarray, tile: np.ndarray, cell: int) -> None:
        codes, start = scratch(CODES, 2), cell // STRIP * STRIP * head_size // each + cell % STRIP
        for at in range(0, head_size, BLOCK):
            scale = quantise_block(x, at, codes)
            store(tile, scales + 2 * (at // BLOCK * TILE + cell), convert(_HALF, splat(_FLOAT, scale)))
            for dim in range(0, BLOCK, each):
                code = codes[dim // STRIP, dim % STRIP]
                byte = code if each == 1 else code & 15 | codes[dim // STRIP, dim % STRIP + 1] << 4
                tile[start + (at + dim) // each * STRIP] = byte

    @inline
    def write_value(x: np.ndarray, tile: np.ndarray, cell: int) -> None:
        codes = scratch(CODES, 2)
        for at in range(0, head_size, BLOCK):
            scale = quantise_block(x, at, codes)
            store(tile, scales + 2 * (at // BLOCK * TILE + cell), convert(_HALF, splat(_FLOAT, scale)))
            for half in unrolled(2):
                place, own = (
                    (at + half * STRIP) * TILE // each + cell // each * STRIP,
                    load(CODES, codes, (half, 0)),
                )
                if each == 2:  # an even cell's partner is yet to come, or was rewound
                    own = load(CODES, tile, place) & 15 | own << 4 if cell % 2 else own & 15
                store(tile, place, own)

    @jit
    def append(k: np.ndarray, v: np.ndarray, cache: Any, position: np.ndarray, kv_heads: np.ndarray) -> None:
        rotated = scratch(head, 1)[0]
        for token in range(len(k)):
            tile, cell = divmod((position[0] + token) % (len(cache.keys) * TILE), TILE)
            for kv_head in kv_heads:
                rotate_key(k[token, kv_head], rotated)
                write_key(rotated, cache.keys[tile, kv_head], cell)
                rotate_value(v[token, kv_head], rotated)
                write_value(rotated, cache.values[tile, kv_head], cell)

    return append
