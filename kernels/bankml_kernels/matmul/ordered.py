"""ggml's x86 float order, with a lane for each row.

ggml keeps eight sums for a row, one for each group of four values in 32, and folds them at the end. These
kernels keep the same eight, each as a vector over the tile's rows, so the bits are the same.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from bankml_kernels.activations import Biased
from bankml_kernels.blocks import SPAN
from bankml_kernels.formats.q2_0 import Q2_0
from bankml_kernels.formats.q8_0 import Q8_0
from bankml_kernels.formats.record import Coded
from bankml_kernels.matmul.interleaved import GROUPS, ByteDot, byte_dot
from bankml_kernels.matmul.kernel import GGML_ORDER, Kernel
from bankml_kernels.matmul.schedule import Schedule, fold, grouped_matmul, prefetcher, streamed_matvec
from bankml_kernels.runtime.cpu import AVX2, InstructionSet
from bankml_kernels.runtime.jit import inline
from bankml_kernels.simd import (
    Vec,
    Vectors,
    convert,
    fma,
    load,
    load_repeated,
    pin,
    splat,
    store,
    unrolled,
    vectors,
)

_STRETCH = 16  # blocks


def _chains(format: Coded) -> int:
    """In Q2_0, even and odd blocks have eight sums each."""
    return 2 if format == Q2_0 else 1


def _group_adder(format: Coded, rows: int, dot: ByteDot, groups: int, tokens: int) -> Callable[..., None]:
    """Adds a block to so many of each token's eight sums, from group `first` on."""
    read_word, codes_of, start, add, finish = dot.word, dot.codes, dot.start, dot.add, dot.finish
    ints, floats, halves, spans = Vec("i32", rows), Vec("f32", rows), Vec("f16", rows), format.spans

    @inline
    def add_groups(
        weights: np.ndarray, at: int, first: int, x: Biased, block: int, blocks: int, sums: Vectors, slot: int
    ) -> None:
        scales, own = vectors(floats, tokens), convert(floats, load(halves, weights, at))
        for span in unrolled(spans):
            for token in unrolled(tokens):
                scales[token] = own * load_repeated(floats, x.d, spans * (block + token * blocks) + span, 4)
            for group in unrolled(groups):
                codes = codes_of(read_word(weights, at, first + group), span)
                for token in unrolled(tokens):
                    index = GROUPS * (spans * (block + token * blocks) + span) + first + group
                    bias, q = load_repeated(ints, x.bias, index, 4), load_repeated(ints, x.q, 4 * index, 4)
                    exact, row = finish(add(start(bias), codes, q), bias), slot + groups * token + group
                    sums[row] = pin(fma(scales[token], convert(floats, exact), sums[row]))

    return add_groups


def _tile_product(format: Coded, isa: InstructionSet, dot: ByteDot, tokens: int) -> Callable[..., None]:
    """A tile is walked several times, each for as many of the sums as fit in registers."""
    rows, groups, chains = isa.rows, isa.lanes // 4, _chains(format)
    floats, block_bytes, each = Vec("f32", rows), rows * format.block_bytes, chains * GROUPS
    add_groups, held, slots = _group_adder(format, rows, dot, groups, tokens), groups * tokens, each * tokens
    prefetch_block = prefetcher(block_bytes)

    @inline
    def product(weights: np.ndarray, tile: int, x: Biased, first: int, leads: bool, out: np.ndarray) -> None:
        blocks, sums = weights.shape[1] // block_bytes, vectors(floats, slots)
        for chain in range(chains):
            for walk in unrolled(GROUPS // groups):
                some = vectors(floats, held)
                for block in range(chain, blocks, chains):
                    at = tile * weights.shape[1] + block * block_bytes
                    if walk == 0 and leads:
                        prefetch_block(weights, at + weights.shape[1])  # the next tile
                    add_groups(weights, at, groups * walk, x, first * blocks + block, blocks, some, 0)
                for i in unrolled(held):
                    sums[i // groups * each + GROUPS * chain + groups * walk + i % groups] = some[i]
        for token in range(tokens):
            fold(sums, each * token, each)
            store(out, (first + token, rows * tile), sums[each * token])

    return product


def _narrow_product(format: Coded, isa: InstructionSet, dot: ByteDot, tokens: int) -> Callable[..., None]:
    """For Q8_0 in 16 registers. A walk is for one sum, so that a code's absolute value serves more tokens.

    The products of the scales are made once for all eight walks of a stretch of blocks.
    """
    rows, block_bytes, read_word, add = isa.rows, isa.rows * format.block_bytes, dot.word, dot.add
    ints, floats, halves = Vec("i32", rows), Vec("f32", rows), Vec("f16", rows)
    prefetch_block, slots, products = prefetcher(block_bytes), GROUPS * tokens, _STRETCH * tokens

    @inline
    def product(weights: np.ndarray, tile: int, x: Biased, first: int, leads: bool, out: np.ndarray) -> None:
        blocks = weights.shape[1] // block_bytes
        sums, scales, some = vectors(floats, slots), vectors(floats, products), vectors(floats, tokens)
        for start in range(0, blocks, _STRETCH):
            count, at = min(_STRETCH, blocks - start), tile * weights.shape[1] + start * block_bytes
            for block in range(count):
                if leads:
                    prefetch_block(weights, at + block * block_bytes + weights.shape[1])
                own = convert(floats, load(halves, weights, at + block * block_bytes))
                for token in unrolled(tokens):
                    theirs = load_repeated(floats, x.d, (first + token) * blocks + start + block, 4)
                    scales[tokens * block + token] = own * theirs
            for group in range(GROUPS):
                for token in unrolled(tokens):
                    some[token] = sums[GROUPS * token + group]
                for block in range(count):
                    codes = read_word(weights, at + block * block_bytes, group)
                    for token in unrolled(tokens):
                        place = SPAN * ((first + token) * blocks + start + block) + 4 * group
                        exact = convert(
                            floats, add(splat(ints, 0), codes, load_repeated(ints, x.q, place, 4))
                        )
                        some[token] = pin(fma(scales[tokens * block + token], exact, some[token]))
                for token in unrolled(tokens):
                    sums[GROUPS * token + group] = some[token]
        for token in range(tokens):
            fold(sums, GROUPS * token, GROUPS)
            store(out, (first + token, rows * tile), sums[GROUPS * token])

    return product


def ordered(format: Coded, isa: InstructionSet, schedule: Schedule) -> Kernel:
    """For the formats where ggml multiplies the two scales first: Q2_0 and Q8_0."""
    rows, dot, chains = isa.rows, byte_dot(format, isa), _chains(format)
    add_groups = _group_adder(format, rows, dot, GROUPS, 1)
    product, together = (_narrow_product, 4) if (format, isa) == (Q8_0, AVX2) else (_tile_product, 2)

    @inline
    def add_block(
        weights: np.ndarray, at: int, x: Biased, block: int, blocks: int, sums: Vectors, slot: int
    ) -> None:
        add_groups(weights, at, 0, x, block, blocks, sums, slot + GROUPS * (block & chains - 1))

    return Kernel(
        name=f"ordered_{isa.name}",
        format=format.name,
        matvec=streamed_matvec(add_block, rows, rows * format.block_bytes, schedule, chains * GROUPS),
        matmul=grouped_matmul(partial(product, format, isa, dot), together),
        pack=dot.pack,
        tile_rows=rows,
        activations=dot.activations(SPAN // GROUPS, exact=True),
        features=isa.features,
        order=GGML_ORDER,
    )
