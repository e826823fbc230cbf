"""The int8 dot product, on every instruction set. A lane is a row, and gains four products at a time."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from bankml_kernels.runtime.cpu import InstructionSet
from bankml_kernels.runtime.jit import inline
from bankml_kernels.simd import (
    Vec,
    Vector,
    absolute,
    bitcast,
    copy_sign,
    dot_byte_pairs,
    dot_byte_quads,
    dot_signed_quads,
    dot_word_pairs,
    select,
    splat,
)

QUAD = 4  # values that a lane multiplies at a time
EACH_BYTE = 0x01010101


class Int8Dot(NamedTuple):
    """Every vector is i32. With `in_pairs`, a lane of a partial sum or of a scale is two 16-bit numbers."""

    add: Callable[..., Vector]  # (partial, a quad of codes, a quad of activations) -> partial
    scaled: Callable[..., Vector]  # (partial, scale) -> their product
    in_pairs: bool

    @property
    def unit(self) -> int:
        """A scale of one."""
        return 0x10001 if self.in_pairs else 1


@cache
def int8_dot(isa: InstructionSet, signed: bool = False) -> Int8Dot:
    """Codes are signed on ARM, and unsigned with VNNI. Without, they are from 0 to 128, or else `signed`."""
    rows, vnni, sdot = isa.rows, isa.has_vnni, isa.has_sdot
    ints, shorts, i8s, u8s = Vec("i32", rows), Vec("i16", 2 * rows), Vec("i8", 4 * rows), Vec("u8", 4 * rows)
    in_pairs, has_masks = not (vnni or sdot or signed), "avx512bw" in isa.features

    @inline
    def add(partial: Vector, codes: Vector, q: Vector) -> Vector:
        if vnni:
            return dot_byte_quads(partial, bitcast(u8s, codes), bitcast(i8s, q))
        if sdot:
            return dot_signed_quads(partial, bitcast(i8s, codes), bitcast(i8s, q))
        if signed:  # each code's sign moves to its activation
            signs, values = bitcast(i8s, codes), bitcast(i8s, q)
            values = select(signs, 0 - values, values) if has_masks else copy_sign(values, signs)
            return partial + dot_word_pairs(
                dot_byte_pairs(bitcast(u8s, absolute(signs)), values), splat(shorts, 1)
            )
        return bitcast(ints, bitcast(shorts, partial) + dot_byte_pairs(bitcast(u8s, codes), bitcast(i8s, q)))

    @inline
    def scaled(partial: Vector, scale: Vector) -> Vector:
        if in_pairs:
            return dot_word_pairs(bitcast(shorts, partial), bitcast(shorts, scale))
        return partial * scale

    return Int8Dot(add, scaled, in_pairs)
