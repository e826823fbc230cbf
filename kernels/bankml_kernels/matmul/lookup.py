"""One and two bits without multiplying: a nibble of codes looks up its share of the dot product.

For each nibble of a row, the input gives a table of all 16 possible sums. One byte shuffle then serves a
register full of rows. A sum needs ten bits, so it is split over two byte tables, as 32 * high + low, and
eight of each add up without leaving their bytes.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from bankml_kernels.activations import Activations, quantise_span
from bankml_kernels.blocks import SCALE_BYTES, SPAN
from bankml_kernels.formats.record import Coded
from bankml_kernels.matmul.kernel import Kernel
from bankml_kernels.matmul.repack import pack_bytes
from bankml_kernels.matmul.schedule import Schedule, prefetcher, streamed_matvec
from bankml_kernels.runtime.cpu import InstructionSet
from bankml_kernels.runtime.jit import inline, jit
from bankml_kernels.simd import (
    Vec,
    Vector,
    Vectors,
    bitcast,
    concat,
    convert,
    dot_byte_pairs,
    fma,
    interleave,
    load,
    load_repeated,
    lookup_bytes,
    pin,
    scratch,
    splat,
    store,
    unrolled,
    vectors,
)
from bankml_kernels.simd.shapes import i8x16, i8x32, i16x16, i16x32

TABLE_BYTES = 32  # 16 low bytes, then 16 high ones
# Sums reach the floats in the top half of a 32-bit lane. The scale undoes that, exactly.
TOP_HALF = np.float32(2.0**-16)
_STRIP_TILES, _TOKENS_TOGETHER = 8, 16  # of a prompt


class Tables(NamedTuple):
    tables: np.ndarray  # int8, TABLE_BYTES for each nibble of a row
    d: np.ndarray  # float32, the scale of each 32 values, times TOP_HALF
    q: np.ndarray  # int8, one for each value


def nibble_weights(format: Coded) -> np.ndarray:
    """(codes in a nibble, 16): the integer weight of each code, for each value of the nibble."""
    shifts = np.arange(0, 4, format.bits)[:, None]
    return format.step * (np.arange(16) >> shifts & (1 << format.bits) - 1) - format.zero


def table_activations(
    name: str, format: Coded, split: Callable[..., tuple[Vector, Vector]], exact: bool = False
) -> Activations:
    """`split(sums, nibble)` turns a nibble's 16 sums into its low and its high bytes."""
    weights = nibble_weights(format).astype(np.int16)
    codes, nibbles = len(weights), SPAN // len(weights)

    @jit
    def prepare(x: np.ndarray, into: Tables) -> None:
        q = scratch(i16x32, 1)
        for span in range(len(into.d)):
            values, scale = quantise_span(x, span, exact)
            into.d[span] = scale * TOP_HALF
            store(q, 0, convert(i16x32, values))
            store(into.q, SPAN * span, convert(i8x32, values))
            for nibble in range(nibbles):
                sums = splat(i16x16, 0)
                for code in unrolled(codes):
                    sums += load(i16x16, weights, (code, 0)) * load_repeated(
                        i16x16, q, codes * nibble + code, 2
                    )
                low, high = split(sums, nibble)
                at = TABLE_BYTES * (nibbles * span + nibble)
                store(into.tables, at, convert(i8x16, low))
                store(into.tables, at + 16, convert(i8x16, high))

    fields = (np.int8, TABLE_BYTES * nibbles), (np.float32, 1), (np.int8, SPAN)
    return Activations(name, Tables, fields, prepare)


@inline
def _split_base_32(sums: Vector, nibble: int) -> tuple[Vector, Vector]:
    """Eight low parts fit a signed byte if each gives up 16. The first high part of the eight repays that."""
    return (sums & 31) - 16, (sums >> 5) + (0 if nibble % 8 else 4)


@cache
def _summable_tables(format: Coded) -> Activations:
    return table_activations(f"{format.name} tables", format, _split_base_32)


def row_order(rows: int) -> tuple[int, ...]:
    """Which row each byte must hold, for `widener`'s lanes to come out in order."""
    byte = np.arange(rows)
    quarter = 2 * (byte % 16 // 8) + byte % 2
    return tuple((quarter * (rows // 4) + 4 * (byte // 16) + byte % 8 // 2).tolist())


def widener(rows: int) -> Callable[[Vector, Vector], Vector]:
    pairs, floats = Vec("i32", rows // 4), Vec("f32", rows)

    @inline
    def widen(front: Vector, back: Vector) -> Vector:
        """Interleaved 16-bit sums as floats, 65536 times too large. No lane moves, which would be slower."""
        a, b = bitcast(pairs, front), bitcast(pairs, back)
        return convert(floats, concat(concat(a << 16, a & -65536), concat(b << 16, b & -65536)))

    return widen


def _span_adder(format: Coded, rows: int, tiles: int) -> Callable[..., None]:
    """For some tiles side by side, which share each load of a table."""
    signed, unsigned, words = Vec("i8", rows), Vec("u8", rows), Vec("i16", rows // 2)
    floats, widen, eights, slots = Vec("f32", rows), widener(rows), format.bits, 2 * tiles

    @inline
    def add_span(codes: Vectors, first: int, x: Tables, span: int, unscaled: Vectors) -> None:
        """`codes` has a vector for each nibble and tile, and this span's start at nibble `first`."""
        wide, one_and_32 = vectors(words, slots), bitcast(unsigned, splat(words, 0x2001))  # front and back
        for eight in unrolled(eights):
            narrow = vectors(signed, slots)  # low and high
            for nibble in unrolled(8):
                at = TABLE_BYTES * (8 * (eights * span + eight) + nibble)
                tables = load_repeated(signed, x.tables, at, 16), load_repeated(signed, x.tables, at + 16, 16)
                for tile in unrolled(tiles):
                    code = codes[tiles * (first + 8 * eight + nibble) + tile]
                    for i in unrolled(2):
                        narrow[2 * tile + i] = pin(narrow[2 * tile + i] + lookup_bytes(tables[i], code))
            for i in unrolled(slots):
                pairs = interleave(narrow[i & -2], narrow[i | 1])[i % 2]
                wide[i] += dot_byte_pairs(one_and_32, pairs)
        for tile in unrolled(tiles):
            exact = widen(wide[2 * tile], wide[2 * tile + 1])
            total = fma(load_repeated(floats, x.d, span, 4), exact, unscaled[tile])
            unscaled[tile] = pin(total)

    return add_span


def _nibble_reader(rows: int) -> Callable[..., Vector]:
    signed, words = Vec("i8", rows), Vec("i16", rows // 2)

    @inline
    def read(weights: np.ndarray, at: int, byte: int, half: int) -> Vector:
        return bitcast(signed, load(words, weights, at + rows * (SCALE_BYTES + byte)) >> 4 * half) & 15

    return read


def _block_adder(format: Coded, rows: int) -> Callable[..., None]:
    signed, halves, floats = Vec("i8", rows), Vec("f16", rows), Vec("f32", rows)
    add_span, read = _span_adder(format, rows, 1), _nibble_reader(rows)
    spans, nibbles = format.spans, 8 * format.bits

    @inline
    def add_block(
        weights: np.ndarray, at: int, x: Tables, block: int, _: int, sums: Vectors, slot: int
    ) -> None:
        unscaled, codes = vectors(floats, 1), vectors(signed, nibbles)
        unscaled[0] = splat(floats, -0.0)
        for span in range(spans):
            for nibble in unrolled(nibbles):
                codes[nibble] = read(weights, at, nibbles // 2 * span + nibble // 2, nibble % 2)
            add_span(codes, 0, x, spans * block + span, unscaled)
        scales = convert(floats, load(halves, weights, at))
        sums[slot] = fma(scales, unscaled[0], sums[slot])

    return add_block


def _pair_adder(format: Coded, rows: int) -> Callable[..., None]:
    """Two tiles' blocks are unpacked once, for every token. Each has two `sums`, from `first` on."""
    signed, halves, floats = Vec("i8", rows), Vec("f16", rows), Vec("f32", rows)
    add_span, read = _span_adder(format, rows, 2), _nibble_reader(rows)
    spans, nibbles = format.spans, 8 * format.bits
    code_rows, block_bytes = 2 * spans * nibbles, rows * format.block_bytes
    prefetch_block = prefetcher(block_bytes)

    @inline
    def add_pair(
        weights: np.ndarray,
        places: tuple[int, int],
        x: Tables,
        block: int,
        blocks: int,
        sums: Vectors,
        first: int,
        tokens: int,
    ) -> None:
        codes, scales, unscaled = vectors(signed, code_rows), vectors(floats, 2), vectors(floats, 2)
        for side in unrolled(2):
            prefetch_block(weights, places[side] + block_bytes)
            scales[side] = convert(floats, load(halves, weights, places[side]))
            for nibble in unrolled(spans * nibbles):
                codes[2 * nibble + side] = read(weights, places[side], nibble // 2, nibble % 2)
        for token in range(tokens):
            for side in unrolled(2):
                unscaled[side] = splat(floats, -0.0)
            for span in range(spans):
                add_span(codes, nibbles * span, x, spans * (block + token * blocks) + span, unscaled)
            for side in unrolled(2):
                slot = first + 2 * token + side
                sums[slot] = fma(scales[side], unscaled[side], sums[slot])

    return add_pair


def _matmul(format: Coded, rows: int) -> Callable[..., None]:
    """A token's tables outweigh a tile. So a block of them serves a strip of tiles while it is in cache."""
    floats, add_pair, block_bytes = Vec("f32", rows), _pair_adder(format, rows), rows * format.block_bytes
    slots = _STRIP_TILES * _TOKENS_TOGETHER

    @inline
    def multiply(weights: np.ndarray, start: int, x: Tables, first: int, out: np.ndarray) -> None:
        tiles, tokens = min(_STRIP_TILES, len(weights) - start), min(_TOKENS_TOGETHER, len(out) - first)
        sums, stride, blocks = vectors(floats, slots), weights.shape[1], weights.shape[1] // block_bytes
        for block in range(blocks):
            for tile in range(0, tiles, 2):
                at = (start + tile) * stride + block * block_bytes
                places = at, at + stride * (tile + 1 < tiles)  # an odd tile is paired with itself
                add_pair(weights, places, x, first * blocks + block, blocks, sums, tile * tokens, tokens)
        for token in range(tokens):
            for tile in range(tiles):
                slot = (tile & -2) * tokens + 2 * token + tile % 2
                store(out, (first + token, rows * (start + tile)), sums[slot])

    @jit
    def matmul(weights: np.ndarray, x: Tables, out: np.ndarray) -> None:
        for start in range(0, len(weights), _STRIP_TILES):
            for first in range(0, len(out), _TOKENS_TOGETHER):
                multiply(weights, start, x, first, out)

    return matmul


def lookup(format: Coded, isa: InstructionSet, schedule: Schedule) -> Kernel:
    rows = 4 * isa.lanes
    return Kernel(
        name=f"lookup_{isa.name}",
        format=format.name,
        matvec=streamed_matvec(_block_adder(format, rows), rows, rows * format.block_bytes, schedule),
        matmul=_matmul(format, rows),
        pack=pack_bytes(format, row_order(rows)),
        tile_rows=rows,
        activations=_summable_tables(format),
        features=isa.features,
        order="one sum a row, block by block",
    )
