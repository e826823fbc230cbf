"""K-quants by byte dot products, with a lane for each row. A superblock is summed wholly in integers.

One token takes codes straight from the tile. For a prompt, a superblock is first unpacked to a byte a code,
in the level-1 cache, and then serves many tokens, whose loop is left with nothing but loads and products.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bankml_kernels.matmul.kernel import Kernel
from bankml_kernels.matmul.schedule import COMPUTE_HEAVY, FAR, NEAR, prefetcher, streamed_matvec
from bankml_kernels.matmul.summed_activations import Q8_K, SUPERBLOCK, Superblocks
from bankml_kernels.matmul.transposed import (
    EACH_BYTE,
    GROUPS,
    CodedFormat,
    code_reader,
    factor_reader,
    lanes_of,
    longest_run,
    pack_transposed,
    run_adder,
)
from bankml_kernels.runtime.cpu import AVX2, InstructionSet
from bankml_kernels.runtime.jit import inline, jit
from bankml_kernels.simd import (
    Vec,
    Vector,
    bitcast,
    convert,
    dot_word_pairs,
    fma,
    load,
    load_repeated,
    lookup_bytes,
    pin,
    scratch,
    splat,
    store,
    unrolled,
)

_SPANS, _MIN_PAIRS = 8, 4
_ZERO = 0x80  # as a byte's place, for `lookup_bytes`
# Where each field starts among the vectors of an unpacked superblock.
_SCALES_AT, _MINS_AT, _FACTORS_AT, _UNPACKED = 64, 80, 84, 86
_TOGETHER = 4  # tokens whose partial sums are in registers at once
_A_PASS = 64  # tokens that one unpacking serves


class Fields(NamedTuple):
    """Each is `read(weights, at, index)`, and gives 32 bits for every row of the superblock at `at`."""

    codes: Callable[..., Vector]  # four, a byte each; the index is a span and a group
    scale: Callable[..., Vector]  # with its sign, and without VNNI once for each 16-bit partial sum
    mins: Callable[..., Vector]  # two, of 16 bits each
    factor: Callable[..., Vector]  # d or dmin, as floats


def superblock_kernel(
    format: CodedFormat,
    isa: InstructionSet,
    file_codes: Callable[..., Vector],
    four_scales: Callable[..., Vector],
) -> Kernel:
    """`four_scales(weights, at, four, is_min)` gives four scales or mins a lane, a byte each."""
    rows, packed = lanes_of(isa).rows, _packed_fields(format, isa, four_scales)
    add_block = _block_adder(format, isa, packed)
    return Kernel(
        name=f"interleaved_{isa.name}",
        format=format.name,
        matvec=streamed_matvec(
            add_block, rows, rows * format.nbytes, COMPUTE_HEAVY._replace(prefetch_bytes=0)
        ),
        matmul=_unpacking_matmul(format, isa, packed, add_block),
        pack=pack_transposed(format, isa, file_codes),
        tile_rows=rows,
        activations=Q8_K,
        features=isa.features,
        order="one sum a row, 256 values at a time",
    )


def _scales_a_span(format: CodedFormat) -> int:
    return 1 if format.has_mins else 2


def _packed_fields(format: CodedFormat, isa: InstructionSet, four_scales: Callable[..., Vector]) -> Fields:
    (rows, words, ints, shorts, _), vnni, has_mins = lanes_of(isa), isa.has_vnni, format.has_mins
    octets, lane_starts = Vec("u8", 4 * rows), np.arange(rows, dtype=np.uint32) % 4 * 4 * EACH_BYTE

    @inline
    def pick(four: Vector, first: int, second: int, third: int, fourth: int) -> Vector:
        """Those bytes of each lane."""
        places = load(words, lane_starts, 0) + (first | second << 8 | third << 16 | fourth << 24)
        return bitcast(ints, lookup_bytes(bitcast(octets, four), bitcast(octets, places)))

    @inline
    def scale(weights: np.ndarray, at: int, run: int) -> Vector:
        four, byte = four_scales(weights, at, run // 4, 0), run % 4
        if has_mins:
            return pick(four, byte, _ZERO, _ZERO if vnni else byte, _ZERO)
        signed = pick(four, _ZERO, byte, _ZERO, byte)
        return signed >> 24 if vnni else bitcast(ints, bitcast(shorts, signed) >> 8)

    @inline
    def mins(weights: np.ndarray, at: int, pair: int) -> Vector:
        return pick(four_scales(weights, at, pair // 2, 1), 2 * (pair % 2), _ZERO, 2 * (pair % 2) + 1, _ZERO)

    return Fields(code_reader(format, isa), scale, mins, factor_reader(format, isa))


def _arithmetic(
    format: CodedFormat, isa: InstructionSet, fields: Fields, tokens: int
) -> tuple[Callable[..., None], Callable[..., None]]:
    """`add_span` adds 32 scaled products to integer `totals`, and `finish` adds those to float `sums`."""
    _, _, ints, shorts, floats = lanes_of(isa)
    read_codes, read_scale, read_mins, read_factor = fields
    has_mins, vnni, scales = format.has_mins, isa.has_vnni, _scales_a_span(format)
    groups = min(GROUPS // scales, longest_run(format, isa))
    add_run = run_adder(isa, read_codes, groups, tokens)

    @inline
    def add_span(
        weights: np.ndarray, at: int, span: int, x: Superblocks, block: int, blocks: int, totals: np.ndarray
    ) -> None:
        partials = scratch(ints, tokens)
        for part in unrolled(GROUPS // groups):
            for token in unrolled(tokens):
                run = 16 * (block + token * blocks) + 2 * span + part
                if has_mins:
                    start = splat(ints, 0)
                elif vnni:
                    start = load_repeated(ints, x.bias, run, 4)
                else:  # 16-bit sums of these codes would overflow; centred, they end within range
                    start = load_repeated(ints, x.pair_bias, 2 * run, 4)
                store(partials, (token, 0), start)
            add_run(weights, at, span, part, x.q, SUPERBLOCK * block, SUPERBLOCK * blocks, partials)
            scale = read_scale(weights, at, scales * span + part % scales)
            for token in unrolled(tokens):
                if vnni:
                    scaled = load(ints, partials, (token, 0)) * scale
                else:
                    scaled = dot_word_pairs(load(shorts, partials, (token, 0)), bitcast(shorts, scale))
                store(totals, (token, 0), pin(load(ints, totals, (token, 0)) + scaled))

    @inline
    def finish(
        weights: np.ndarray,
        at: int,
        x: Superblocks,
        block: int,
        blocks: int,
        totals: np.ndarray,
        sums: np.ndarray,
        slot: int,
    ) -> None:
        for token in unrolled(tokens):
            index = block + token * blocks
            value = convert(floats, load(ints, totals, (token, 0))) * read_factor(weights, at, 0)
            if has_mins:
                offset = splat(ints, 0)
                for pair in unrolled(_MIN_PAIRS):
                    two_sums = load_repeated(shorts, x.sums, _SPANS * index + 2 * pair, 4)
                    offset += dot_word_pairs(bitcast(shorts, read_mins(weights, at, pair)), two_sums)
                value -= convert(floats, offset) * read_factor(weights, at, 1)
            d = load_repeated(floats, x.d, index, 4)
            store(sums, (slot + token, 0), fma(value, d, load(floats, sums, (slot + token, 0))))

    return add_span, finish


def _block_adder(format: CodedFormat, isa: InstructionSet, fields: Fields) -> Callable[..., None]:
    rows, _, ints, _, _ = lanes_of(isa)
    (add_span, finish), span_bytes = _arithmetic(format, isa, fields, 1), rows * format.nbytes // _SPANS
    prefetch_span, ahead = prefetcher(span_bytes), (NEAR if isa == AVX2 else FAR).prefetch_bytes

    @inline
    def add_block(
        weights: np.ndarray, at: int, x: Superblocks, block: int, blocks: int, sums: np.ndarray, slot: int
    ) -> None:
        totals = scratch(ints, 1)
        store(totals, 0, splat(ints, 0))
        for span in unrolled(_SPANS):
            # A little at a time: asking for a whole superblock at once would stall the arithmetic.
            prefetch_span(weights, at + ahead + span_bytes * span)
            add_span(weights, at, span, x, block, blocks, totals)
        finish(weights, at, x, block, blocks, totals, sums, slot)

    return add_block


def _unpacker(format: CodedFormat, fields: Fields) -> Callable[..., None]:
    codes, scale, mins, factor = fields
    runs, pairs, factors = _SPANS * _scales_a_span(format), _MIN_PAIRS * format.has_mins, 1 + format.has_mins

    @inline
    def unpack(weights: np.ndarray, at: int, unpacked: np.ndarray) -> None:
        for span in range(_SPANS):
            for group in unrolled(GROUPS):
                store(unpacked, (GROUPS * span + group, 0), codes(weights, at, span, group))
        for run in unrolled(runs):
            store(unpacked, (_SCALES_AT + run, 0), scale(weights, at, run))
        for pair in unrolled(pairs):
            store(unpacked, (_MINS_AT + pair, 0), mins(weights, at, pair))
        for which in unrolled(factors):
            store(unpacked, (_FACTORS_AT + which, 0), factor(weights, at, which))

    return unpack


def _unpacked_fields(isa: InstructionSet) -> Fields:
    _, _, ints, _, floats = lanes_of(isa)

    @inline
    def codes(unpacked: np.ndarray, _: int, span: int, group: int) -> Vector:
        return load(ints, unpacked, (GROUPS * span + group, 0))

    def reader(vec: Vec, first: int) -> Callable[..., Vector]:
        @inline
        def read(unpacked: np.ndarray, _: int, index: int) -> Vector:
            return load(vec, unpacked, (first + index, 0))

        return read

    return Fields(codes, reader(ints, _SCALES_AT), reader(ints, _MINS_AT), reader(floats, _FACTORS_AT))


def _unpacking_matmul(
    format: CodedFormat,
    isa: InstructionSet,
    packed: Fields,
    add_block: Callable[..., None],
) -> Callable[..., None]:
    rows, _, ints, _, floats = lanes_of(isa)
    together, a_pass, block_bytes = _TOGETHER, _A_PASS, rows * format.nbytes
    ready = _unpacked_fields(isa)
    unpack, (add_span, finish) = _unpacker(format, packed), _arithmetic(format, isa, ready, together)
    span_bytes = block_bytes // _SPANS
    prefetch_span = prefetcher(span_bytes)

    @jit
    def matmul(weights: np.ndarray, x: Superblocks, out: np.ndarray) -> None:
        blocks = weights.shape[1] // block_bytes
        unpacked, totals, sums = scratch(ints, _UNPACKED), scratch(ints, together), scratch(floats, a_pass)
        for first in range(0, len(out), a_pass):
            count = min(a_pass, len(out) - first)
            grouped = count - count % together
            for tile in range(len(weights)):
                for token in range(count):
                    store(sums, (token, 0), splat(floats, 0))
                for block in range(blocks):
                    at = (tile * blocks + block) * block_bytes
                    if grouped:
                        unpack(weights, at, unpacked)
                    for token in range(0, grouped, together):
                        index = (first + token) * blocks + block
                        for slot in unrolled(together):
                            store(totals, (slot, 0), splat(ints, 0))
                        for span in range(_SPANS):
                            if token == 0:
                                prefetch_span(weights, at + block_bytes + span_bytes * span)
                            add_span(unpacked, 0, span, x, index, blocks, totals)
                        finish(unpacked, 0, x, index, blocks, totals, sums, token)
                    for token in range(grouped, count):
                        add_block(weights, at, x, (first + token) * blocks + block, blocks, sums, token)
                for token in range(count):
                    store(out, (first + token, rows * tile), load(floats, sums, (token, 0)))

    return matmul
