"""GEMV and GEMM for any record, by int8 dot products with a lane for each row.

One token takes its operands straight from the tile. For a prompt, 256 columns are first unpacked to a byte a
weight, in the level-1 cache, and then serve many tokens, whose loop is left with only loads and products.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from bankml_kernels.blocks import SPAN
from bankml_kernels.formats.record import SUPERBLOCK, Coded
from bankml_kernels.matmul.dot import QUAD, int8_dot
from bankml_kernels.matmul.kernel import Kernel
from bankml_kernels.matmul.panel import Panel, Shape, panel_of
from bankml_kernels.matmul.planes import planes_of
from bankml_kernels.matmul.schedule import Schedule, fewer_together, group_ends, prefetcher, streamed_matvec
from bankml_kernels.matmul.shuffle import record_packer
from bankml_kernels.matmul.summed import Q8_1, centred
from bankml_kernels.matmul.unpack import Operands, State, sums_of, tile_operands
from bankml_kernels.runtime.cpu import InstructionSet
from bankml_kernels.runtime.jit import inline, jit
from bankml_kernels.simd import (
    Vec,
    Vector,
    Vectors,
    bitcast,
    convert,
    dot_word_pairs,
    fma,
    load_repeated,
    pin,
    splat,
    store,
    unrolled,
    vectors,
)

_A_PASS = 132  # tokens that one unpacking serves: whole groups of four or six
_PREFETCHING = 4  # the first groups of a pass, which share the asking for the next panel


def generated(format: Coded, isa: InstructionSet, schedule: Schedule) -> Kernel:
    planes = planes_of(format)
    sums = sums_of(planes, isa)
    shape, operands = Shape(format, isa, sums, isa.rows * planes.nbytes), tile_operands(planes, isa, sums)
    # The high digit takes all of the bias.
    zero = sums.zero >> 4 * (sums.digits - 1)
    prepared = centred(
        format.activations, sums.group, zero, sums.run, int8_dot(isa).in_pairs, sums.digits == 2
    )
    add_block = _block_adder(shape, operands, schedule.prefetch_bytes)
    return Kernel(
        name=f"interleaved_{isa.name}",
        format=format.name,
        matvec=streamed_matvec(add_block, isa.rows, shape.block_bytes, schedule._replace(prefetch_bytes=0)),
        matmul=_unpacking_matmul(shape, operands),
        pack=record_packer(format, isa.rows),
        tile_rows=isa.rows,
        activations=Q8_1 if format.activations == "Q8_1" else prepared,
        features=isa.features,
        order=f"one sum a row, {sums.chunk} values at a time",
    )


def _step_adder(shape: Shape, operands: Operands, tokens: int) -> Callable[..., None]:
    """Adds a step's scaled products to each token's integer total. Tokens are `blocks` apart in `x`."""
    ints, dot, sums = Vec("i32", shape.isa.rows), int8_dot(shape.isa), shape.sums
    add, scaled, read_codes, read_scale = dot.add, dot.scaled, operands.codes, operands.scale
    weights, runs, quads = shape.format.block_weights, shape.runs, sums.run // QUAD
    has_bias, biases, in_digits = sums.zero != 0, weights // sums.run, sums.digits == 2

    @inline
    def add_step(
        source: Any, at: int, step: int, x: Any, block: int, blocks: int, totals: Vectors, state: Any
    ) -> None:
        for part in unrolled(runs):
            run, partials, lows = runs * step + part, vectors(ints, tokens), vectors(ints, tokens)
            if has_bias:
                for token in unrolled(tokens):
                    partials[token] = load_repeated(ints, x.bias, biases * (block + token * blocks) + run, 4)
            for i in unrolled(quads):
                codes = read_codes(source, at, quads * run + i, state)
                for token in unrolled(tokens):
                    place = weights * (block + token * blocks) + QUAD * (quads * run + i)
                    q = load_repeated(ints, x.high if in_digits else x.q, place, 4)
                    partials[token] = pin(add(partials[token], codes, q))
                    if in_digits:
                        lows[token] = pin(add(lows[token], codes, load_repeated(ints, x.low, place, 4)))
            scale = read_scale(source, at, run, state)
            for token in unrolled(tokens):
                product = scaled(partials[token], scale)
                if in_digits:
                    product = (product << 4) + scaled(lows[token], scale)
                totals[token] = pin(totals[token] + product) if tokens == 1 else totals[token] + pin(product)

    return add_step


def _wide_step_adder(shape: Shape, operands: Operands, tokens: int) -> Callable[..., None]:
    """The same totals, from a panel's 16-bit weights, which hold their scales already."""
    shorts, read_codes = Vec("i16", 2 * shape.isa.rows), operands.codes
    weights, quads = shape.format.block_weights, shape.runs * shape.sums.run // QUAD

    @inline
    def add_step(
        panel: Vectors, at: int, step: int, x: Any, block: int, blocks: int, totals: Vectors, _: Any
    ) -> None:
        for i in unrolled(2 * quads):
            codes = bitcast(shorts, read_codes(panel, at, 2 * quads * step + i, None))
            for token in unrolled(tokens):
                q = load_repeated(
                    shorts, x.wide, weights * (block + token * blocks) + QUAD * quads * step + 2 * i, 4
                )
                totals[token] = pin(totals[token] + dot_word_pairs(codes, q))

    return add_step


def _finisher(shape: Shape, operands: Operands) -> Callable[..., Vector]:
    """Gives one token's float sum, with a chunk's integer total added to it."""
    format, rows, sums = shape.format, shape.isa.rows, shape.sums
    shorts, ints, floats = Vec("i16", 2 * rows), Vec("i32", rows), Vec("f32", rows)
    read_mins, read_factor, pairs, has_mins = operands.mins, operands.factor, shape.min_pairs, format.has_mins
    is_q8_1, is_q8_k = format.activations == "Q8_1", format.activations == "Q8_K"
    spans, groups = format.block_weights // (SUPERBLOCK if is_q8_k else SPAN), sums.chunk // sums.group
    chunks, pair_bytes = shape.chunks, 2 * min(groups, 2)

    @inline
    def finish(source: Any, at: int, chunk: int, x: Any, block: int, total: Vector, before: Vector) -> Vector:
        span = spans * block + chunk // (chunks // spans)
        exact, theirs = convert(floats, total), load_repeated(floats, x.d, span, 4)
        d, dmin = bitcast(floats, read_factor(source, at, chunk, 0)), read_factor(source, at, chunk, 1)
        if is_q8_1:  # the two terms mostly cancel, so they meet each other before they meet the sum
            return before + fma(
                exact, d * theirs, bitcast(floats, dmin ^ 1 << 31) * load_repeated(floats, x.s, span, 4)
            )
        if has_mins:
            offset = splat(ints, 0)
            for pair in unrolled(pairs):
                two = load_repeated(shorts, x.sums, groups * (chunks * block + chunk) + 2 * pair, pair_bytes)
                offset += dot_word_pairs(bitcast(shorts, read_mins(source, at, chunk, pair)), two)
            return fma(exact * d - convert(floats, offset) * bitcast(floats, dmin), theirs, before)
        return fma(exact * d, theirs, before) if is_q8_k else fma(exact, d * theirs, before)

    return finish


def _block_adder(shape: Shape, operands: Operands, ahead: int) -> Callable[..., None]:
    ints, words, chunks, steps = (
        Vec("i32", shape.isa.rows),
        Vec("u32", shape.isa.rows),
        shape.chunks,
        shape.steps,
    )
    add_step, finish = _step_adder(shape, operands, 1), _finisher(shape, operands)
    step_bytes = shape.block_bytes // (chunks * steps)
    prefetch_step, start, places = prefetcher(step_bytes if ahead else 0), operands.start, operands.places

    @inline
    def add_block(
        weights: np.ndarray, at: int, x: Any, block: int, blocks: int, sums: Vectors, slot: int
    ) -> None:
        state, total = State(vectors(words, 2), vectors(words, places)), sums[slot]
        start(weights, at, state)
        for chunk in unrolled(chunks):
            totals = vectors(ints, 1)
            for part in unrolled(steps):
                step = steps * chunk + part
                # A little at a time: asking for a whole superblock at once would stall the arithmetic.
                prefetch_step(weights, at + ahead + step_bytes * step)
                add_step(weights, at, step, x, block, blocks, totals, state)
            total = finish(weights, at, chunk, x, block, totals[0], total)
        sums[slot] = total

    return add_block


def _panel_adder(shape: Shape, panel: Panel, tokens: int) -> Callable[..., None]:
    ints, size, chunks, steps = Vec("i32", shape.isa.rows), panel.size, shape.chunks, shape.steps
    add_step = (_wide_step_adder if shape.is_wide else _step_adder)(shape, panel.operands, tokens)
    finish = _finisher(shape, panel.operands)

    @inline
    def add_panel(
        panel: Vectors, count: int, x: Any, first: int, blocks: int, sums: Vectors, slot: int
    ) -> None:
        for block in range(count):
            for chunk in range(chunks):
                totals = vectors(ints, tokens)
                for step in range(steps * chunk, steps * (chunk + 1)):
                    add_step(panel, size * block, step, x, first + block, blocks, totals, None)
                for token in unrolled(tokens):
                    own, before = first + block + token * blocks, sums[slot + token]
                    sums[slot + token] = finish(panel, size * block, chunk, x, own, totals[token], before)

    return add_panel


def _unpacking_matmul(shape: Shape, tile: Operands) -> Callable[..., None]:
    rows, block_bytes, together, a_pass = shape.isa.rows, shape.block_bytes, shape.isa.tokens, _A_PASS
    ints, floats, unpacked = Vec("i32", rows), Vec("f32", rows), panel_of(shape, tile)
    few = fewer_together(together)
    add_many, add_few, add_one = map(cache(partial(_panel_adder, shape, unpacked)), (together, few, 1))
    unpack, size, width = unpacked.fill, unpacked.size, max(1, SUPERBLOCK // shape.format.block_weights)
    panel_size, panel_bytes = width * size, width * block_bytes
    share = -(-panel_bytes // (together * _PREFETCHING))
    prefetch_share = prefetcher(together * share)

    @jit
    def matmul(weights: np.ndarray, x: Any, out: np.ndarray) -> None:
        blocks, panel = weights.shape[1] // block_bytes, vectors(ints, panel_size)
        for first in range(0, len(out), a_pass):
            tokens = min(a_pass, len(out) - first)
            grouped, rest = group_ends(tokens, together, few)
            for tile in range(len(weights)):
                sums = vectors(floats, a_pass)
                for start in range(0, blocks, width):
                    count = 1 if width == 1 else min(width, blocks - start)
                    at = (tile * blocks + start) * block_bytes
                    for block in range(count):
                        unpack(weights, at + block * block_bytes, panel, size * block)
                    for token in range(grouped, together * _PREFETCHING, together):  # groups that it lacks
                        prefetch_share(weights, at + panel_bytes + share * token)
                    for token in range(0, grouped, together):
                        if token < together * _PREFETCHING:
                            prefetch_share(weights, at + panel_bytes + share * token)
                        add_many(panel, count, x, (first + token) * blocks + start, blocks, sums, token)
                    for token in range(grouped, rest, few):
                        add_few(panel, count, x, (first + token) * blocks + start, blocks, sums, token)
                    for token in range(rest, tokens * (few > 1)):
                        add_one(panel, count, x, (first + token) * blocks + start, blocks, sums, token)
                for token in range(tokens):
                    store(out, (first + token, rows * tile), sums[token])

    return matmul
