"""Q1_0, Q2_0, Q4_0 and Q8_0 by hand, with rows interleaved so that a lane is a row.

Four activations are repeated across a register and meet four codes of every row in the tile. For a prompt,
each unpacked register of codes is used for several tokens before the next is unpacked.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bankml_kernels.activations import Activations, Biased, biased
from bankml_kernels.blocks import SCALE_BYTES, SPAN
from bankml_kernels.formats.record import Coded
from bankml_kernels.matmul.dot import int8_dot
from bankml_kernels.matmul.i8mm import i8mm_summer
from bankml_kernels.matmul.kernel import Kernel
from bankml_kernels.matmul.repack import pack_words
from bankml_kernels.matmul.schedule import Schedule, grouped_matmul, streamed_matvec, tile_product
from bankml_kernels.runtime.cpu import AVX2, InstructionSet
from bankml_kernels.runtime.jit import inline
from bankml_kernels.simd import (
    Vec,
    Vector,
    Vectors,
    convert,
    fma,
    load,
    load_repeated,
    pin,
    scratch,
    splat,
    unrolled,
    vectors,
)

GROUPS = SPAN // 4  # of four values: what one lane multiplies at a time
_INDEX = Vec("i64", 1)


class ByteDot(NamedTuple):
    """How one format meets one instruction set. Every vector is i32, a lane to a row."""

    pack: Callable[[np.ndarray], np.ndarray]
    activations: Callable[..., Activations]  # `biased`, but for its zero and units
    word: Callable[..., Vector]  # (weights, the block's offset, group) -> that group of every span
    codes: Callable[..., Vector]  # (word, span) -> four codes a lane
    start: Callable[..., Vector]  # (bias) -> partial
    add: Callable[..., Vector]  # (partial, codes, four activations a lane) -> partial
    finish: Callable[..., Vector]  # (partial, bias) -> the integer sums


def byte_dot(format: Coded, isa: InstructionSet) -> ByteDot:
    """Spans that share a nibble are masked but not shifted, and the activations make up for their place."""
    rows, bits, step, vnni = isa.rows, format.bits, format.step, isa.has_vnni
    ints = Vec("i32", rows)
    # VNNI wants unsigned codes, so Q8_0's are moved up by 128. AVX2 would saturate on those, and moves
    # each code's sign to its activation instead. ARM's are signed, and any of them will do.
    flip = 128 if bits == 8 and vnni else 0
    dot = int8_dot(isa, signed=bits == 8)
    scaled, scale, has_bias = dot.scaled, step * dot.unit, not vnni and bits < 8
    # Q1_0's codes count double. AVX2 doubles as it widens; VNNI gets that from reading the high nibble.
    lift = 4 if vnni and step > 1 else 0
    units = tuple((1 << lift + bits * span) // (step if vnni else 1) for span in range(format.spans))
    mask = ((1 << bits) - 1 << lift) * 0x01010101

    @inline
    def word(weights: np.ndarray, at: int, group: int) -> Vector:
        if bits == 8:
            return load(ints, weights, at + rows * (SCALE_BYTES + 4 * group))
        packed, move = load(ints, weights, at + rows * (SCALE_BYTES + 4 * (group % 4))), lift - group // 4 * 4
        return packed << move if move > 0 else packed >> -move

    @inline
    def codes(word: Vector, span: int) -> Vector:
        return word & mask << bits * span

    @inline
    def start(bias: Vector) -> Vector:
        return bias if vnni else splat(ints, 0)

    @inline
    def finish(partial: Vector, bias: Vector) -> Vector:
        """A span's 16 products of up to 15 * 127 fit 16 bits, so widening could wait until now."""
        return scaled(partial, splat(ints, scale)) + bias if has_bias else partial

    activations = functools.partial(biased, flip if bits == 8 else format.zero, units=units)
    return ByteDot(pack_words(format, rows, bits < 4, flip), activations, word, codes, start, dot.add, finish)


def _block_adder(
    format: Coded, isa: InstructionSet, dot: ByteDot, scaled: bool, tokens: int
) -> Callable[..., None]:
    rows, read_word, codes_of, start, add, finish = (
        isa.rows,
        dot.word,
        dot.codes,
        dot.start,
        dot.add,
        dot.finish,
    )
    ints, floats, halves, spans = Vec("i32", rows), Vec("f32", rows), Vec("f16", rows), format.spans

    # One sum is a chain of slow instructions. A lone token keeps the core busy with its spans side by side.
    unroll = min(spans, rows // 8) if tokens == 1 else 1
    chains, paired = tokens * unroll, tokens > 1 and "i8mm" in isa.features
    sum_pairs = i8mm_summer(rows, read_word, codes_of, tokens)

    @inline
    def add_spans(
        weights: np.ndarray, at: int, first: int, x: Biased, block: int, blocks: int, unscaled: Vectors
    ) -> None:
        partials, places = vectors(ints, chains), scratch(_INDEX, chains)
        for chain in unrolled(chains):
            places[chain, 0] = index = spans * (block + chain % tokens * blocks) + first + chain // tokens
            partials[chain] = start(load_repeated(ints, x.bias, index, 4))
        if paired:
            sum_pairs(weights, at, first, x, places, partials)
        for group in unrolled(0 if paired else GROUPS):
            word = read_word(weights, at, group)
            for chain in unrolled(chains):
                q = load_repeated(ints, x.q, SPAN * places[chain, 0] + 4 * group, 4)
                partial = add(partials[chain], codes_of(word, first + chain // tokens), q)
                partials[chain] = pin(partial)
        for chain in unrolled(chains):
            index, token = places[chain, 0], chain % tokens
            exact = finish(partials[chain], load_repeated(ints, x.bias, index, 4))
            d = load_repeated(floats, x.d, index, 4) if scaled else splat(floats, 1)
            unscaled[token] = fma(convert(floats, exact), d, unscaled[token])

    @inline
    def add_block(
        weights: np.ndarray, at: int, x: Biased, block: int, blocks: int, sums: Vectors, slot: int
    ) -> None:
        unscaled = vectors(floats, tokens)
        for token in unrolled(tokens):
            unscaled[token] = splat(floats, -0.0)
        for part in unrolled(spans // unroll):
            add_spans(weights, at, part * unroll, x, block, blocks, unscaled)
        scales = convert(floats, load(halves, weights, at))
        for token in unrolled(tokens):
            sums[slot + token] = fma(unscaled[token], scales, sums[slot + token])

    return add_block


def interleaved(format: Coded, isa: InstructionSet, schedule: Schedule, scaled: bool = True) -> Kernel:
    """Unless `scaled`, the activations' scales are left for the caller to apply."""
    dot = byte_dot(format, isa)
    adder, block_bytes = (
        functools.partial(_block_adder, format, isa, dot, scaled),
        isa.rows * format.block_bytes,
    )
    # Plain AVX2 is short of issue slots, and slow enough that memory keeps up with one group's prefetches.
    product = functools.partial(tile_product, adder, isa.rows, block_bytes, once=isa == AVX2)
    return Kernel(
        name=f"interleaved_{isa.name}",
        format=format.name,
        matvec=streamed_matvec(adder(1), isa.rows, block_bytes, schedule),
        matmul=grouped_matmul(product, isa.tokens),
        pack=dot.pack,
        tile_rows=isa.rows,
        activations=dot.activations(SPAN),
        features=isa.features,
        order="one sum a row, block by block",
    )
