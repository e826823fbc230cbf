"""One and two bits without multiplying: a nibble of codes looks up its share of the dot product.

For each nibble of a row, the input gives a table of all 16 possible sums. One byte shuffle then serves a
register full of rows. A sum needs ten bits, so it is split over two byte tables, as 32 * high + low, and
eight of each add up without leaving their bytes.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from bankml_kernels.activations import Activations, quantise_span
from bankml_kernels.blocks import SCALE_BYTES, SPAN, BlockFormat
from bankml_kernels.cpu import InstructionSet
from bankml_kernels.jit import inline, jit
from bankml_kernels.kernel import Kernel
from bankml_kernels.simd import (
    Vec,
    Vector,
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
)
from bankml_kernels.tiles import pack_bytes
from bankml_kernels.walks import PANEL_BYTES, Walk, grouped_matmul, streamed_matvec

TABLE_BYTES = 32  # 16 low bytes, then 16 high ones
# Sums reach the floats in the top half of a 32-bit lane. The scale undoes that, exactly.
TOP_HALF = np.float32(2.0**-16)

i8x16, i16x16, i16x32 = Vec("i8", 16), Vec("i16", 16), Vec("i16", SPAN)


class Tables(NamedTuple):
    tables: np.ndarray  # int8, TABLE_BYTES for each nibble of a row
    d: np.ndarray  # float32, the scale of each 32 values, times TOP_HALF


def nibble_weights(format: BlockFormat) -> np.ndarray:
    """(codes in a nibble, 16): the integer weight of each code, for each value of the nibble."""
    shifts = np.arange(0, 4, format.bits)[:, None]
    return format.step * (np.arange(16) >> shifts & (1 << format.bits) - 1) - format.zero


def table_activations(
    name: str, format: BlockFormat, split: Callable[..., tuple[Vector, Vector]]
) -> Activations:
    """`split(sums, nibble)` turns a nibble's 16 sums into its low and its high bytes."""
    weights = nibble_weights(format).astype(np.int16)
    codes, nibbles = len(weights), SPAN // len(weights)

    @jit
    def prepare(x: np.ndarray, into: Tables) -> None:
        q = scratch(i16x32, 1)
        for span in range(len(into.d)):
            values, scale = quantise_span(x, span)
            into.d[span] = scale * TOP_HALF
            store(q, 0, convert(i16x32, values))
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

    return Activations(name, Tables, ((np.int8, TABLE_BYTES * nibbles), (np.float32, 1)), prepare)


@inline
def _split_base_32(sums: Vector, nibble: int) -> tuple[Vector, Vector]:
    """Eight low parts fit a signed byte if each gives up 16. The first high part of the eight repays that."""
    return (sums & 31) - 16, (sums >> 5) + (0 if nibble % 8 else 4)


@cache
def _summable_tables(format: BlockFormat) -> Activations:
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


def _block_adder(format: BlockFormat, rows: int, tokens: int) -> Callable[..., None]:
    signed, unsigned, words = Vec("i8", rows), Vec("u8", rows), Vec("i16", rows // 2)
    halves, floats, widen = Vec("f16", rows), Vec("f32", rows), widener(rows)
    spans, rounds = format.spans, format.bits
    nibbles = 8 * rounds  # in a span

    @inline
    def sum_eight(codes: np.ndarray, first: int, tables: np.ndarray, at: int) -> tuple[Vector, Vector]:
        low = high = splat(signed, 0)
        for nibble in unrolled(8):
            code, table = load(signed, codes, (first + nibble, 0)), at + TABLE_BYTES * (first + nibble)
            low += lookup_bytes(load_repeated(signed, tables, table, 16), code)
            high += lookup_bytes(load_repeated(signed, tables, table + 16, 16), code)
        one_and_32 = bitcast(unsigned, splat(words, 0x2001))
        front, back = interleave(low, high)
        return dot_byte_pairs(one_and_32, front), dot_byte_pairs(one_and_32, back)

    @inline
    def add_block(
        weights: np.ndarray, at: int, x: Tables, block: int, blocks: int, sums: np.ndarray, slot: int
    ) -> None:
        unscaled, codes = scratch(floats, tokens), scratch(signed, nibbles)
        for token in unrolled(tokens):
            store(unscaled, (token, 0), splat(floats, -0.0))
        for span in range(spans):
            for nibble in unrolled(nibbles):
                packed = load(words, weights, at + rows * (SCALE_BYTES + nibbles // 2 * span + nibble // 2))
                store(codes, (nibble, 0), bitcast(signed, packed >> 4 * (nibble % 2)) & 15)
            for token in unrolled(tokens):
                index, front, back = spans * (block + token * blocks) + span, splat(words, 0), splat(words, 0)
                for part in unrolled(rounds):
                    a, b = sum_eight(codes, 8 * part, x.tables, TABLE_BYTES * nibbles * index)
                    front, back = front + a, back + b
                d, total = load_repeated(floats, x.d, index, 4), load(floats, unscaled, (token, 0))
                store(unscaled, (token, 0), pin(fma(d, widen(front, back), total)))
        scales = convert(floats, load(halves, weights, at))
        for token in unrolled(tokens):
            total = load(floats, sums, (slot + token, 0))
            store(sums, (slot + token, 0), fma(scales, load(floats, unscaled, (token, 0)), total))

    return add_block


def lookup(format: BlockFormat, isa: InstructionSet, walk: Walk, together: int = 4) -> Kernel:
    rows = 4 * isa.lanes
    adder, block_bytes = partial(_block_adder, format, rows), rows * format.nbytes
    return Kernel(
        name=f"lookup_{isa.name}",
        format=format.name,
        matvec=streamed_matvec(adder(1), rows, block_bytes, walk),
        # A token's tables outweigh a tile, so they serve a panel of tiles while they are in cache.
        matmul=grouped_matmul(adder, rows, block_bytes, together, PANEL_BYTES),
        pack=pack_bytes(format, row_order(rows)),
        tile_rows=rows,
        activations=_summable_tables(format),
        features=isa.features,
        order="one sum a row, block by block",
    )
