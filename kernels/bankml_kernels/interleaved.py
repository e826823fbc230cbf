"""Any block format by byte dot products, with rows interleaved so that a lane is a row.

Four activations are repeated across a register and meet four codes of every row in the tile. For a prompt,
each unpacked register of codes is used for several tokens before the next is unpacked.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bankml_kernels.activations import Biased, biased
from bankml_kernels.blocks import SCALE_BYTES, SPAN, BlockFormat
from bankml_kernels.cpu import InstructionSet
from bankml_kernels.jit import inline
from bankml_kernels.kernel import Kernel
from bankml_kernels.simd import (
    Vec,
    Vector,
    absolute,
    bitcast,
    convert,
    copy_sign,
    dot_byte_pairs,
    dot_byte_quads,
    dot_word_pairs,
    fma,
    load,
    load_repeated,
    scratch,
    splat,
    store,
    unrolled,
)
from bankml_kernels.tiles import pack_words, prefetch_ahead, tiled_products

GROUPS = SPAN // 4  # of four values: what one lane multiplies at a time


class ByteDot(NamedTuple):
    """How one format meets one instruction set. Every vector is i32, a lane to a row."""

    rows: int
    zero: int  # of the codes as packed
    pack: Callable[[np.ndarray], np.ndarray]
    codes: Callable[..., Vector]  # (weights, the span's offset, group) -> four codes a lane
    add: Callable[..., Vector]  # (partial, codes, four activations a lane) -> partial
    finish: Callable[..., Vector]  # (partial, bias) -> the integer sums


def byte_dot(format: BlockFormat, isa: InstructionSet) -> ByteDot:
    rows, bits, vnni = 2 * isa.lanes, format.bits, isa.has_vnni
    ints, words, unsigned, signed = (
        Vec("i32", rows),
        Vec("i16", 2 * rows),
        Vec("u8", 4 * rows),
        Vec("i8", 4 * rows),
    )
    # VNNI wants unsigned codes, so Q8_0's are moved up by 128. AVX2 would saturate on those, and moves
    # each code's sign to its activation instead.
    flip = 128 if bits == 8 and vnni else 0
    keep_signs = bits == 8 and not vnni

    @inline
    def codes(weights: np.ndarray, at: int, group: int) -> Vector:
        word, plane = (group % 4, group // 4) if bits == 4 else divmod(group, 8 // bits)
        return bitcast(
            ints,
            bitcast(unsigned, load(ints, weights, at + 4 * rows * word) >> bits * plane) & (1 << bits) - 1,
        )

    @inline
    def add(partial: Vector, codes: Vector, q: Vector) -> Vector:
        if vnni:
            return dot_byte_quads(partial, bitcast(unsigned, codes), bitcast(signed, q))
        if keep_signs:
            sizes = bitcast(unsigned, absolute(bitcast(signed, codes)))
            pairs = dot_byte_pairs(sizes, copy_sign(bitcast(signed, q), bitcast(signed, codes)))
            return partial + dot_word_pairs(pairs, splat(words, 1))
        # A span's 16 products of up to 15 * 127 fit 16 bits, so widening can wait for `finish`.
        return bitcast(
            ints, bitcast(words, partial) + dot_byte_pairs(bitcast(unsigned, codes), bitcast(signed, q))
        )

    step = format.step

    @inline
    def finish(partial: Vector, bias: Vector) -> Vector:
        if keep_signs:
            return partial
        return (
            partial * step if vnni else dot_word_pairs(bitcast(words, partial), splat(words, step))
        ) + bias

    return ByteDot(rows, format.zero + flip, pack_words(format, rows, bits < 4, flip), codes, add, finish)


def _tile_product(format: BlockFormat, isa: InstructionSet, tokens: int) -> Callable[..., None]:
    """One tile times `tokens` tokens, with one sum a row."""
    rows, _, _, read_codes, add, finish = byte_dot(format, isa)
    ints, floats, halves = Vec("i32", rows), Vec("f32", rows), Vec("f16", rows)
    spans, block_bytes, span_bytes = format.spans, rows * format.nbytes, rows * 4 * format.bits

    @inline
    def product(weights: np.ndarray, tile: int, x: Biased, first: int, out: np.ndarray, stride: int) -> None:
        blocks = weights.shape[1] // block_bytes
        totals, partials = scratch(floats, tokens), scratch(ints, tokens)
        for token in unrolled(tokens):
            store(totals, (token, 0), splat(floats, 0))
        for block in range(blocks):
            at = (tile * blocks + block) * block_bytes
            prefetch_ahead(weights, at, block_bytes)
            scales = convert(floats, load(halves, weights, at))
            for span in range(spans):
                for token in unrolled(tokens):
                    store(partials, (token, 0), splat(ints, 0))
                for group in unrolled(GROUPS):
                    codes = read_codes(weights, at + rows * SCALE_BYTES + span_bytes * span, group)
                    for token in unrolled(tokens):
                        index = ((first + token) * blocks + block) * spans + span
                        q = load_repeated(ints, x.q, SPAN * index + 4 * group, 4)
                        store(partials, (token, 0), add(load(ints, partials, (token, 0)), codes, q))
                for token in unrolled(tokens):
                    index = ((first + token) * blocks + block) * spans + span
                    sums = finish(load(ints, partials, (token, 0)), load_repeated(ints, x.bias, index, 4))
                    scale = scales * load_repeated(floats, x.d, index, 4)
                    store(
                        totals,
                        (token, 0),
                        fma(convert(floats, sums), scale, load(floats, totals, (token, 0))),
                    )
        for token in unrolled(tokens):
            store(out, (first + token) * stride + rows * tile, load(floats, totals, (token, 0)))

    return product


def interleaved(format: BlockFormat, isa: InstructionSet, together: int = 4) -> Kernel:
    dot = byte_dot(format, isa)
    matvec, matmul = tiled_products(
        _tile_product(format, isa, 1), _tile_product(format, isa, together), together
    )
    return Kernel(
        name=f"interleaved_{isa.name}",
        format=format.name,
        matvec=matvec,
        matmul=matmul,
        pack=dot.pack,
        tile_rows=dot.rows,
        activations=biased(dot.zero, SPAN),
        features=isa.features,
        order="one sum a row, 32 values at a time",
    )
