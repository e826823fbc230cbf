"""A record's terms for one weight, as compiled code, and the dequantiser that multiplies them out."""

from collections.abc import Callable
from functools import cache
from math import gcd
from typing import NamedTuple

import numpy as np

from bankml_kernels.formats.record import SIGN, Coded, Field
from bankml_kernels.runtime.jit import inline, jit
from bankml_kernels.simd import Vec, Vector, bitcast, convert, maximum, splat, sum_lanes


class Terms(NamedTuple):
    """Each is `term(block, i)`, for weight `i`."""

    level: Callable[..., int]
    scale: Callable[..., int]
    minimum: Callable[..., int]
    d: Callable[..., np.float32]
    dmin: Callable[..., np.float32]


def float_decoder(dtype: str, unit: float, lanes: int) -> Callable[[Vector], Vector]:
    """From u16 lanes that hold a float's bits, to float32 lanes."""
    halves, shorts, ints, floats = (Vec(element, lanes) for element in ("f16", "i16", "i32", "f32"))
    is_power, is_e4m3, factor = dtype == "float8_e8m0fnu", dtype == "float8_e4m3fn", np.float32(unit)

    @inline
    def decode(bits: Vector) -> Vector:
        if is_power:  # halved here, as ggml does, so that the largest is finite. The two least are subnormal.
            power = convert(ints, bits)
            return bitcast(floats, maximum(power - 1 << 23, power + 1 << 21)) * (factor + factor)
        if is_e4m3:  # ggml ignores its sign, and reads its NaN as zero
            size = bitcast(shorts, bits & 0x7F) & (bits != 0x7F)
            return convert(floats, bitcast(halves, size << 7)) * (factor * np.float32(256))
        return convert(floats, bitcast(halves, bits)) * factor

    return decode


def _integer(field: Field) -> Callable[..., int]:
    _, span, read, step, offset = field

    @inline
    def value(block: np.ndarray, i: int) -> int:
        return step * read(block, i // span) + offset

    return value


def _float(field: Field, dtype: str, unit: float) -> Callable[..., np.float32]:
    bits, decode, one = _integer(field), float_decoder(dtype, unit, 1), Vec("u16", 1)

    @inline
    def value(block: np.ndarray, i: int) -> np.float32:
        return sum_lanes(decode(splat(one, bits(block, i))))

    return value


@cache
def terms(format: Coded) -> Terms:
    code, sign, levels = _integer(format.codes), _integer(format.signs), np.array(format.levels, np.int16)
    grid, width = format.grid, format.codes.span

    @inline
    def level(block: np.ndarray, i: int) -> int:
        if grid is None:
            return levels[code(block, i)]
        return levels[grid[code(block, i), i % width] + SIGN * sign(block, i)]

    d, dmin = _float(format.d, format.d_type, format.d_unit), _float(format.dmin, "float16", 1)
    return Terms(level, _integer(format.scales), _integer(format.mins), d, dmin)


def group_of(format: Coded) -> int:
    """How many weights in a row share every term but their level."""
    return gcd(format.d.span, format.scales.span if format.scales.bits else 0)


@cache
def dequantiser(format: Coded) -> Callable[[np.ndarray, np.ndarray], None]:
    """Fills float32 (blocks, weights a block) from uint8 (blocks, bytes a block), with ggml's bits."""
    level, scale, minimum, d, dmin = terms(format)
    weights, group = format.block_weights, group_of(format)

    @jit
    def dequantise(blocks: np.ndarray, out: np.ndarray) -> None:
        for index in range(len(blocks)):
            block = blocks[index]
            for first in range(0, weights, group):
                step = d(block, first) * np.float32(scale(block, first))
                offset = dmin(block, first) * np.float32(minimum(block, first))
                for i in range(first, first + group):
                    out[index, i] = step * np.float32(level(block, i)) - offset

    return dequantise
