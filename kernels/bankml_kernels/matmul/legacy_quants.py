"""Q4_1, Q5_0 and Q5_1, which files of other formats hold where a tensor is delicate or its width is odd.

A block of 32 weights is an f16 `d`; an f16 `m`, unless it is Q5_0; a word of fifth bits, unless it is Q4_1;
and nibbles, the low ones first. A weight is `d * code + m`, or in Q5_0 `d * (code - 16)`.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from bankml_kernels.activations import Q8, biased
from bankml_kernels.blocks import SPAN, read_scale
from bankml_kernels.matmul.kernel import GENERIC_ORDER, Kernel
from bankml_kernels.matmul.schedule import Schedule, grouped_matmul, streamed_matvec
from bankml_kernels.matmul.summed_activations import Q8_1
from bankml_kernels.matmul.transposed import (
    EACH_BYTE,
    GROUPS,
    CodedFormat,
    code_reader,
    factor_reader,
    lanes_of,
    longest_run,
    move_bits,
    pack_transposed,
    run_adder,
)
from bankml_kernels.runtime.cpu import AVX2, AVX512, InstructionSet
from bankml_kernels.runtime.jit import inline, jit
from bankml_kernels.simd import (
    Vector,
    convert,
    dot_word_pairs,
    fma,
    load,
    load_repeated,
    scratch,
    splat,
    store,
    unrolled,
)

FORMATS = {
    "Q4_1": CodedFormat("Q4_1", SPAN, nbytes=20, bits=4, has_mins=True),
    "Q5_0": CodedFormat("Q5_0", SPAN, nbytes=22, bits=5, has_mins=False),
    "Q5_1": CodedFormat("Q5_1", SPAN, nbytes=24, bits=5, has_mins=True),
}
_Q5_0_ZERO = 16
_SCHEDULE = Schedule(2, 0)
_A_BIT_TO_EACH_BYTE = 1 | 1 << 7 | 1 << 14 | 1 << 21  # as a factor, for a number of four bits


def _reference(format: CodedFormat) -> Kernel:
    nbytes, bits, has_mins = format.nbytes, format.bits, format.has_mins
    nibbles_at, fifth_bits_at, zero = nbytes - 16, format.header_bytes, 0 if has_mins else _Q5_0_ZERO

    @jit
    def matvec(blocks: np.ndarray, x: Any, out: np.ndarray) -> None:
        for row in range(len(out)):
            total = np.float32(0)
            for block in range(len(x.d)):
                at, exact = nbytes * block, 0
                for i in range(SPAN):
                    code = blocks[row, at + nibbles_at + i % 16] >> 4 * (i // 16) & 15
                    fifth = blocks[row, at + fifth_bits_at + i // 8] >> i % 8 & 1 if bits == 5 else 0
                    exact += ((code | fifth << 4) - zero) * x.q[SPAN * block + i]
                term = read_scale(blocks, row, at) * x.d[block] * np.float32(exact)
                if has_mins:
                    term += read_scale(blocks, row, at + 2) * x.s[block]
                total += term
            out[row] = total

    return Kernel("reference", format.name, matvec, activations=Q8_1 if has_mins else Q8, order=GENERIC_ORDER)


def _file_codes(format: CodedFormat, isa: InstructionSet) -> Callable[..., Vector]:
    words, first_nibbles, has_fifth_bits = lanes_of(isa).words, format.nbytes // 4 - 4, format.bits == 5

    @inline
    def codes(columns: np.ndarray, _: int, group: int) -> Vector:
        low = move_bits(load(words, columns, (first_nibbles + group % 4, 0)), 4 * (group // 4), 0, 4)
        if has_fifth_bits:
            fifths = load(words, columns, (first_nibbles - 1, 0)) >> 4 * group & 15
            return low | (fifths * _A_BIT_TO_EACH_BYTE & EACH_BYTE) << 4
        return low

    return codes


def _block_adder(format: CodedFormat, isa: InstructionSet, tokens: int) -> Callable[..., None]:
    _, _, ints, shorts, floats = lanes_of(isa)
    has_mins, vnni, groups = format.has_mins, isa.has_vnni, longest_run(format, isa)
    add_run, read_factor = (
        run_adder(isa, code_reader(format, isa), groups, tokens),
        factor_reader(format, isa),
    )

    @inline
    def add_block(
        weights: np.ndarray, at: int, x: Any, block: int, blocks: int, sums: np.ndarray, slot: int
    ) -> None:
        partials, totals = scratch(ints, tokens), scratch(ints, tokens)
        for part in unrolled(GROUPS // groups):
            for token in unrolled(tokens):
                store(partials, (token, 0), splat(ints, 0))
            add_run(weights, at, 0, part, x.q, SPAN * block, SPAN * blocks, partials)
            for token in unrolled(tokens):
                if vnni:
                    exact = load(ints, partials, (token, 0))
                else:
                    exact = dot_word_pairs(load(shorts, partials, (token, 0)), splat(shorts, 1))
                store(totals, (token, 0), exact + load(ints, totals, (token, 0)) if part else exact)
        d, m = read_factor(weights, at, 0), read_factor(weights, at, 1)
        for token in unrolled(tokens):
            index, exact = block + token * blocks, load(ints, totals, (token, 0))
            total, scale = load(floats, sums, (slot + token, 0)), d * load_repeated(floats, x.d, index, 4)
            if has_mins:
                # The two terms mostly cancel, so they meet each other before they meet the sum.
                total += fma(convert(floats, exact), scale, m * load_repeated(floats, x.s, index, 4))
            else:
                total = fma(convert(floats, exact + load_repeated(ints, x.bias, index, 4)), scale, total)
            store(sums, (slot + token, 0), total)

    return add_block


def _interleaved(format: CodedFormat, isa: InstructionSet) -> Kernel:
    rows, adder = lanes_of(isa).rows, functools.partial(_block_adder, format, isa)
    return Kernel(
        name=f"interleaved_{isa.name}",
        format=format.name,
        matvec=streamed_matvec(adder(1), rows, rows * format.nbytes, _SCHEDULE),
        matmul=grouped_matmul(adder, rows, rows * format.nbytes, 4),
        pack=pack_transposed(format, isa, _file_codes(format, isa)),
        tile_rows=rows,
        activations=Q8_1 if format.has_mins else biased(_Q5_0_ZERO, SPAN),
        features=isa.features,
        order="one sum a row, 32 values at a time",
    )


def ladder(name: str) -> tuple[Kernel, ...]:
    format = FORMATS[name]
    return _reference(format), _interleaved(format, AVX2), _interleaved(format, AVX512)
