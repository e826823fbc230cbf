"""Any block format by byte dot products, with rows interleaved so that a lane is a row.

Four activations are repeated across a register and meet four codes of every row in the tile. For a prompt,
each unpacked register of codes is used for several tokens before the next is unpacked.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bankml_kernels.activations import Activations, Biased, biased
from bankml_kernels.blocks import SCALE_BYTES, SPAN, BlockFormat
from bankml_kernels.matmul.i8mm import i8mm_summer
from bankml_kernels.matmul.kernel import Kernel
from bankml_kernels.matmul.repack import pack_words
from bankml_kernels.matmul.schedule import Schedule, grouped_matmul, streamed_matvec
from bankml_kernels.runtime.cpu import InstructionSet
from bankml_kernels.runtime.jit import inline
from bankml_kernels.simd import (
    Vec,
    Vector,
    absolute,
    bitcast,
    convert,
    copy_sign,
    dot_byte_pairs,
    dot_byte_quads,
    dot_signed_quads,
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

GROUPS = SPAN // 4  # of four values: what one lane multiplies at a time
_INDEX = Vec("i64", 1)


class ByteDot(NamedTuple):
    """How one format meets one instruction set. Every vector is i32, a lane to a row."""

    rows: int
    pack: Callable[[np.ndarray], np.ndarray]
    activations: Callable[..., Activations]  # `biased`, but for its zero and units
    word: Callable[..., Vector]  # (weights, the block's offset, group) -> that group of every span
    codes: Callable[..., Vector]  # (word, span) -> four codes a lane
    start: Callable[..., Vector]  # (bias) -> partial
    add: Callable[..., Vector]  # (partial, codes, four activations a lane) -> partial
    finish: Callable[..., Vector]  # (partial, bias) -> the integer sums


def byte_dot(format: BlockFormat, isa: InstructionSet) -> ByteDot:
    """Spans that share a nibble are masked but not shifted, and the activations make up for their place."""
    rows, bits, step, vnni = 2 * isa.lanes, format.bits, format.step, isa.has_vnni
    ints, words = Vec("i32", rows), Vec("i16", 2 * rows)
    unsigned, signed = Vec("u8", 4 * rows), Vec("i8", 4 * rows)
    # VNNI wants unsigned codes, so Q8_0's are moved up by 128. AVX2 would saturate on those, and moves
    # each code's sign to its activation instead. ARM's are signed, and any of them will do.
    flip = 128 if bits == 8 and vnni else 0
    sdot = isa.has_sdot
    keep_signs = bits == 8 and not (vnni or sdot)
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
    def add(partial: Vector, codes: Vector, q: Vector) -> Vector:
        if vnni:
            return dot_byte_quads(partial, bitcast(unsigned, codes), bitcast(signed, q))
        if sdot:
            return dot_signed_quads(partial, bitcast(signed, codes), bitcast(signed, q))
        if keep_signs:
            sizes = bitcast(unsigned, absolute(bitcast(signed, codes)))
            pairs = dot_byte_pairs(sizes, copy_sign(bitcast(signed, q), bitcast(signed, codes)))
            return partial + dot_word_pairs(pairs, splat(words, 1))
        # A span's 16 products of up to 15 * 127 fit 16 bits, so widening can wait for `finish`.
        return bitcast(
            ints, bitcast(words, partial) + dot_byte_pairs(bitcast(unsigned, codes), bitcast(signed, q))
        )

    @inline
    def finish(partial: Vector, bias: Vector) -> Vector:
        if vnni or keep_signs:
            return partial
        if sdot:
            return partial * step + bias
        return dot_word_pairs(bitcast(words, partial), splat(words, step)) + bias

    activations = functools.partial(biased, format.zero + flip, units=units)
    return ByteDot(
        rows, pack_words(format, rows, bits < 4, flip), activations, word, codes, start, add, finish
    )


def _block_adder(
    format: BlockFormat, isa: InstructionSet, dot: ByteDot, scaled: bool, tokens: int
) -> Callable[..., None]:
    rows, _, _, read_word, codes_of, start, add, finish = dot
    ints, floats, halves, spans = Vec("i32", rows), Vec("f32", rows), Vec("f16", rows), format.spans

    # One sum is a chain of slow instructions. A lone token keeps the core busy with its spans side by side.
    unroll = min(spans, rows // 8) if tokens == 1 else 1
    chains, paired = tokens * unroll, tokens > 1 and "i8mm" in isa.features
    sum_pairs = i8mm_summer(rows, read_word, codes_of, tokens)

    @inline
    def add_spans(
        weights: np.ndarray, at: int, first: int, x: Biased, block: int, blocks: int, unscaled: np.ndarray
    ) -> None:
        partials, places = scratch(ints, chains), scratch(_INDEX, chains)
        for chain in unrolled(chains):
            places[chain, 0] = index = spans * (block + chain % tokens * blocks) + first + chain // tokens
            store(partials, (chain, 0), start(load_repeated(ints, x.bias, index, 4)))
        if paired:
            sum_pairs(weights, at, first, x, places, partials)
        for group in unrolled(0 if paired else GROUPS):
            word = read_word(weights, at, group)
            for chain in unrolled(chains):
                q = load_repeated(ints, x.q, SPAN * places[chain, 0] + 4 * group, 4)
                partial = add(load(ints, partials, (chain, 0)), codes_of(word, first + chain // tokens), q)
                store(partials, (chain, 0), pin(partial))
        for chain in unrolled(chains):
            index, token = places[chain, 0], (chain % tokens, 0)
            exact = finish(load(ints, partials, (chain, 0)), load_repeated(ints, x.bias, index, 4))
            d = load_repeated(floats, x.d, index, 4) if scaled else splat(floats, 1)
            store(unscaled, token, fma(convert(floats, exact), d, load(floats, unscaled, token)))

    @inline
    def add_block(
        weights: np.ndarray, at: int, x: Biased, block: int, blocks: int, sums: np.ndarray, slot: int
    ) -> None:
        unscaled = scratch(floats, tokens)
        for token in unrolled(tokens):
            store(unscaled, (token, 0), splat(floats, -0.0))
        for part in unrolled(spans // unroll):
            add_spans(weights, at, part * unroll, x, block, blocks, unscaled)
        scales = convert(floats, load(halves, weights, at))
        for token in unrolled(tokens):
            total = load(floats, sums, (slot + token, 0))
            store(sums, (slot + token, 0), fma(load(floats, unscaled, (token, 0)), scales, total))

    return add_block


def interleaved(format: BlockFormat, isa: InstructionSet, schedule: Schedule, scaled: bool = True) -> Kernel:
    """Unless `scaled`, the activations' scales are left for the caller to apply."""
    dot = byte_dot(format, isa)
    adder, block_bytes = functools.partial(_block_adder, format, isa, dot, scaled), dot.rows * format.nbytes
    return Kernel(
        name=f"interleaved_{isa.name}",
        format=format.name,
        matvec=streamed_matvec(adder(1), dot.rows, block_bytes, schedule),
        matmul=grouped_matmul(adder, dot.rows, block_bytes, together=4),
        pack=dot.pack,
        tile_rows=dot.rows,
        activations=dot.activations(SPAN),
        features=isa.features,
        order="one sum a row, block by block",
    )
