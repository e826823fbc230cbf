"""Any block format by byte dot products, with rows interleaved so that a lane is a row.

Four activations are repeated across a register and meet four codes of every row in the tile. For a prompt,
each unpacked register of codes is used for several tokens before the next is unpacked.
"""

import functools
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
    pin,
    scratch,
    splat,
    store,
    unrolled,
)
from bankml_kernels.tiles import pack_words
from bankml_kernels.walks import Walk, grouped_matmul, streamed_matvec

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


def _block_adder(format: BlockFormat, dot: ByteDot, tokens: int) -> Callable[..., None]:
    rows, _, _, read_codes, add, finish = dot
    ints, floats, halves = Vec("i32", rows), Vec("f32", rows), Vec("f16", rows)
    spans, span_bytes = format.spans, rows * 4 * format.bits

    @inline
    def add_block(
        weights: np.ndarray, at: int, x: Biased, block: int, blocks: int, sums: np.ndarray, slot: int
    ) -> None:
        partials = scratch(ints, tokens)
        for span in range(spans):
            for token in unrolled(tokens):
                store(partials, (token, 0), splat(ints, 0))
            for group in unrolled(GROUPS):
                codes = read_codes(weights, at + rows * SCALE_BYTES + span_bytes * span, group)
                for token in unrolled(tokens):
                    q = load_repeated(
                        ints, x.q, SPAN * (spans * (block + token * blocks) + span) + 4 * group, 4
                    )
                    store(partials, (token, 0), pin(add(load(ints, partials, (token, 0)), codes, q)))
            scales = convert(floats, load(halves, weights, at))
            for token in unrolled(tokens):
                index, total = spans * (block + token * blocks) + span, load(floats, sums, (slot + token, 0))
                exact = finish(load(ints, partials, (token, 0)), load_repeated(ints, x.bias, index, 4))
                scale = scales * load_repeated(floats, x.d, index, 4)
                store(sums, (slot + token, 0), fma(convert(floats, exact), scale, total))

    return add_block


def interleaved(format: BlockFormat, isa: InstructionSet, walk: Walk, together: int = 4) -> Kernel:
    dot = byte_dot(format, isa)
    adder, block_bytes = functools.partial(_block_adder, format, dot), dot.rows * format.nbytes
    return Kernel(
        name=f"interleaved_{isa.name}",
        format=format.name,
        matvec=streamed_matvec(adder(1), dot.rows, block_bytes, walk),
        matmul=grouped_matmul(adder, dot.rows, block_bytes, together),
        pack=dot.pack,
        tile_rows=dot.rows,
        activations=biased(dot.zero, SPAN),
        features=isa.features,
        order="one sum a row, 32 values at a time",
    )
