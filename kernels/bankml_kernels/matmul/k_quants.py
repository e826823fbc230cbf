"""Q4_K, Q5_K and Q6_K: superblocks of 256 weights, in which each run of 32 or 16 has a small integer scale.

| Format | Bytes, in order                                                 | A weight is                     |
| Q4_K   | f16 d, f16 dmin, 12 of scales and mins, 128 of nibbles          | d * scale * code - dmin * min   |
| Q5_K   | the same, with 32 of fifth bits before the nibbles              | the same                        |
| Q6_K   | 128 of nibbles, 64 of top bit pairs, 16 signed scales, f16 d    | d * scale * (code - 32)         |
"""

from collections.abc import Callable

import numpy as np

from bankml_kernels.blocks import SPAN, read_scale
from bankml_kernels.matmul.kernel import GENERIC_ORDER, Kernel
from bankml_kernels.matmul.summed_activations import Q6_K_ZERO, Q8_K, SUPERBLOCK, Superblocks
from bankml_kernels.matmul.superblocks import superblock_kernel
from bankml_kernels.matmul.transposed import CodedFormat, lanes_of, move_bits
from bankml_kernels.runtime.cpu import AVX2, AVX512, InstructionSet
from bankml_kernels.runtime.jit import inline, jit
from bankml_kernels.simd import Vec, Vector, load, scratch, splat, store

FORMATS = {
    "Q4_K": CodedFormat("Q4_K", SUPERBLOCK, nbytes=144, bits=4, has_mins=True),
    "Q5_K": CodedFormat("Q5_K", SUPERBLOCK, nbytes=176, bits=5, has_mins=True),
    "Q6_K": CodedFormat("Q6_K", SUPERBLOCK, nbytes=210, bits=6, has_mins=False, header_at=192),
}
_SIXES_AT, _FIFTH_BITS_AT = 4, 16
_TOP_BITS_AT, _SIGNED_SCALES_AT = 128, 192
f32x8, i32x8 = Vec("f32", 8), Vec("i32", 8)


@inline
def _six_bits(block: np.ndarray, span: int, is_min: int) -> int:
    """The first four scales and mins have a byte each. The rest have a nibble, and those bytes' top bits."""
    byte = block[_SIXES_AT + 4 * is_min + span % 4]
    if span < 4:
        return byte & 63
    return block[_SIXES_AT + 4 + span] >> 4 * is_min & 15 | byte >> 6 << 4


def _reference(format: CodedFormat) -> Kernel:
    nbytes, bits, has_mins = format.nbytes, format.bits, format.has_mins
    d_at = 0 if has_mins else nbytes - 2

    @inline
    def scaled_code(block: np.ndarray, span: int, i: int) -> int:
        if has_mins:
            code = block[nbytes - 128 + SPAN * (span // 2) + i] >> 4 * (span % 2) & 15
            fifth = block[_FIFTH_BITS_AT + i] >> span & 1 if bits == 5 else 0
            return _six_bits(block, span, 0) * (code | fifth << 4)
        half, quarter = divmod(span, 4)
        low = block[64 * half + SPAN * (quarter % 2) + i] >> 4 * (quarter // 2) & 15
        top = block[_TOP_BITS_AT + SPAN * half + i] >> 2 * quarter & 3
        return np.int8(block[_SIGNED_SCALES_AT + 2 * span + i // 16]) * ((low | top << 4) - Q6_K_ZERO)

    @jit
    def matvec(blocks: np.ndarray, x: Superblocks, out: np.ndarray) -> None:
        exact, sums = scratch(i32x8, 1), scratch(f32x8, 1)  # ggml keeps a sum for every eighth weight
        for row in range(len(out)):
            total = np.float32(0)
            store(sums, 0, splat(f32x8, 0))
            for index in range(len(x.d)):
                at, mins = nbytes * index, 0
                block = blocks[row, at : at + nbytes]
                store(exact, 0, splat(i32x8, 0))
                for span in range(8):
                    for i in range(SPAN):
                        exact[0, i % 8] += (
                            scaled_code(block, span, i) * x.q[SUPERBLOCK * index + SPAN * span + i]
                        )
                    if has_mins:
                        mins += _six_bits(block, span, 1) * x.sums[8 * index + span]
                for lane in range(8):
                    sums[0, lane] += (
                        read_scale(blocks, row, at + d_at) * x.d[index] * np.float32(exact[0, lane])
                    )
                if has_mins:
                    total -= read_scale(blocks, row, at + 2) * x.d[index] * np.float32(mins)
            for lane in range(8):
                total += sums[0, lane]
            out[row] = total

    return Kernel("reference", format.name, matvec, activations=Q8_K, order=GENERIC_ORDER)


def _file_codes(format: CodedFormat, isa: InstructionSet) -> Callable[..., Vector]:
    words, bits, nibbles_at = lanes_of(isa).words, format.bits, format.nbytes - 128

    @inline
    def codes(columns: np.ndarray, span: int, group: int) -> Vector:
        if bits == 6:
            half, quarter = span >> 2, span & 3
            nibbles = load(words, columns, (16 * half + 8 * (quarter & 1) + group, 0))
            tops = load(words, columns, (_TOP_BITS_AT // 4 + 8 * half + group, 0))
            return move_bits(nibbles >> 4 * (quarter >> 1), 0, 0, 4) | move_bits(tops >> 2 * quarter, 0, 4, 2)
        nibbles = load(words, columns, (nibbles_at // 4 + 8 * (span >> 1) + group, 0))
        fifths = load(words, columns, (_FIFTH_BITS_AT // 4 + group, 0))
        return move_bits(nibbles >> 4 * (span & 1), 0, 0, 4) | move_bits(fifths >> span, 0, 4, bits - 4)

    return codes


def _four_scales(format: CodedFormat, isa: InstructionSet) -> Callable[..., Vector]:
    (rows, words, *_), has_mins = lanes_of(isa), format.has_mins

    @inline
    def read(weights: np.ndarray, at: int, four: int, is_min: int) -> Vector:
        if not has_mins:
            return load(words, weights, at + 4 * rows * four)
        first = load(words, weights, at + rows * (_SIXES_AT + 4 * is_min))
        if four == 0:
            return move_bits(first, 0, 0, 6)
        nibbles = load(words, weights, at + rows * (_SIXES_AT + 8))
        return move_bits(nibbles, 4 * is_min, 0, 4) | move_bits(first, 6, 4, 2)

    return read


def ladder(name: str) -> tuple[Kernel, ...]:
    format = FORMATS[name]
    tuned = (
        superblock_kernel(format, isa, _file_codes(format, isa), _four_scales(format, isa))
        for isa in (AVX2, AVX512)
    )
    return _reference(format), *tuned
