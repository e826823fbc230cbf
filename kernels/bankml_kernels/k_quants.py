"""Q4_K, Q5_K and Q6_K: superblocks of 256 weights, in which each run of 32 or 16 has a small integer scale.

| Format | Bytes, in order                                                 | A weight is                     |
| Q4_K   | f16 d, f16 dmin, 12 of scales and mins, 128 of nibbles          | d * scale * code - dmin * min   |
| Q5_K   | the same, with 32 of fifth bits before the nibbles              | the same                        |
| Q6_K   | 128 of nibbles, 64 of top bit pairs, 16 signed scales, f16 d    | d * scale * (code - 32)         |
"""

from collections.abc import Callable

import numpy as np

from bankml_kernels.blocks import SPAN, read_scale
from bankml_kernels.cpu import AVX2, AVX512, InstructionSet
from bankml_kernels.jit import inline, jit
from bankml_kernels.kernel import GENERIC_ORDER, Kernel
from bankml_kernels.simd import Vec, Vector, load, scratch, splat, store
from bankml_kernels.summed_activations import Q6_K_ZERO, Q8_K, SUPERBLOCK, Superblocks
from bankml_kernels.superblocks import Fields, SuperblockFormat, superblock_kernel
from bankml_kernels.transposed import EACH_BYTE, half_reader, lanes_of, move_bits

FORMATS = {
    "Q4_K": SuperblockFormat("Q4_K", nbytes=144, bits=4, run=32, d_at=0),
    "Q5_K": SuperblockFormat("Q5_K", nbytes=176, bits=5, run=32, d_at=0),
    "Q6_K": SuperblockFormat("Q6_K", nbytes=210, bits=6, run=16, d_at=208),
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


def _reference(format: SuperblockFormat) -> Kernel:
    nbytes, bits, d_at, has_mins = format.nbytes, format.bits, format.d_at, format.has_mins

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


def _fields_with_mins(format: SuperblockFormat, isa: InstructionSet) -> Fields:
    rows, bits, *_ = lanes_of(isa)
    nibbles_at, has_fifth_bits = format.nbytes - 128, format.bits == 5

    @inline
    def codes(weights: np.ndarray, at: int, group: int) -> Vector:
        span, byte = group // 8, 4 * (group % 8)
        nibbles = load(bits, weights, at + rows * (nibbles_at + SPAN * (span // 2) + byte))
        low = move_bits(nibbles, 4 * (span % 2), 0, 15 * EACH_BYTE)
        if has_fifth_bits:
            return low | move_bits(
                load(bits, weights, at + rows * (_FIFTH_BITS_AT + byte)), span, 4, EACH_BYTE
            )
        return low

    def four_sixes(is_min: int) -> Callable[..., Vector]:
        @inline
        def read(weights: np.ndarray, at: int, four: int) -> Vector:
            first = load(bits, weights, at + rows * (_SIXES_AT + 4 * is_min))
            if four == 0:
                return first & 63 * EACH_BYTE
            nibbles = load(bits, weights, at + rows * (_SIXES_AT + 8))
            return move_bits(nibbles, 4 * is_min, 0, 15 * EACH_BYTE) | move_bits(first, 6, 4, 3 * EACH_BYTE)

        return read

    return Fields(codes, four_sixes(0), four_sixes(1), half_reader(isa, format.d_at, paired=True))


def _q6_k_fields(format: SuperblockFormat, isa: InstructionSet) -> Fields:
    rows, bits, *_ = lanes_of(isa)

    @inline
    def codes(weights: np.ndarray, at: int, group: int) -> Vector:
        half, quarter, byte = group // 32, group // 8 % 4, 4 * (group % 8)
        nibbles = load(bits, weights, at + rows * (64 * half + SPAN * (quarter % 2) + byte))
        tops = load(bits, weights, at + rows * (_TOP_BITS_AT + SPAN * half + byte))
        low = move_bits(nibbles, 4 * (quarter // 2), 0, 15 * EACH_BYTE)
        return low | move_bits(tops, 2 * quarter, 4, 3 * EACH_BYTE)

    @inline
    def scales(weights: np.ndarray, at: int, four: int) -> Vector:
        return load(bits, weights, at + rows * (_SIGNED_SCALES_AT + 4 * four))

    return Fields(codes, scales, scales, half_reader(isa, format.d_at, paired=False))


def ladder(name: str) -> tuple[Kernel, ...]:
    format = FORMATS[name]
    fields = _fields_with_mins if format.has_mins else _q6_k_fields
    return _reference(format), *(
        superblock_kernel(format, isa, fields(format, isa)) for isa in (AVX2, AVX512)
    )
