"""e to the x on vectors: x = n ln 2 + r, so that e^x is 2^n times a polynomial in r.

The constants are ggml's, since exact kernels need its bits. Its two builds finish differently.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from bankml_kernels.runtime.jit import inline
from bankml_kernels.simd import Vec, Vector, absolute, bitcast, fma, maximum, select, splat

_ROUNDER = 1.5 * 2**23  # adding it leaves a whole number in a float's low bits
_ROUNDER_BITS = int(np.float32(_ROUNDER).view(np.int32))
_LOG2_E, _LN2_HIGH, _LN2_LOW = map(float.fromhex, ("0x1.715476p+0", "0x1.62e4p-1", "0x1.7f7d1cp-20"))
_C1, _C2, _C3, _C4, _C5 = map(
    float.fromhex, ("0x1.ffffecp-1", "0x1.fffdb6p-2", "0x1.555e66p-3", "0x1.573e2ep-5", "0x1.0e4020p-7")
)
_BIAS, _MANTISSA_BITS, _LARGEST_POWER = 127, 23, 192
_NEGLIGIBLE, _GIVES_ZERO = -60.0, -88.0

Exponential = Callable[[Vector], Vector]


@cache
def _parts(lanes: int) -> tuple[Callable[..., Vector], ...]:
    floats, integers = Vec("f32", lanes), Vec("i32", lanes)

    @inline
    def reduce(x: Vector) -> tuple[Vector, Vector, Vector, Vector]:
        """n as floats and as integers, r, and the series from r^2 on, divided by r^2."""
        rounded = fma(x, splat(floats, _LOG2_E), splat(floats, _ROUNDER))
        n = rounded - _ROUNDER
        r = fma(n, splat(floats, -_LN2_LOW), fma(n, splat(floats, -_LN2_HIGH), x))
        high = fma(splat(floats, _C5), r, splat(floats, _C4))
        low = fma(splat(floats, _C3), r, splat(floats, _C2))
        return n, bitcast(integers, rounded) - _ROUNDER_BITS, r, fma(high, r * r, low)

    @inline
    def two_to(power: Vector) -> Vector:
        return bitcast(floats, (power + _BIAS) << _MANTISSA_BITS)

    return reduce, two_to


@cache
def ggml_exp(lanes: int) -> Exponential:
    """The bits of ggml's build for vectors of so many lanes, for every float."""
    floats, (reduce, two_to), adds_one_first = Vec("f32", lanes), _parts(lanes), lanes == 16

    @inline
    def exp(x: Vector) -> Vector:
        n, power, r, rest = reduce(x)
        # Scaling in two halves keeps each factor a normal float, and only the second one rounds.
        half = two_to(power >> 1)
        other_half = two_to(power - (power >> 1))
        if adds_one_first:
            result = fma(rest, r * r, fma(splat(floats, _C1), r, splat(floats, 1))) * half * other_half
        else:
            excess, whole = fma(rest, r * r, r * _C1), two_to(power)
            result = select(
                absolute(n) > 126, fma(excess, half, half) * other_half, fma(excess, whole, whole)
            )
        limit = select(n > 0, splat(floats, np.inf), splat(floats, 0))
        return select(absolute(n) > _LARGEST_POWER, limit, result)

    return exp


@cache
def softmax_exp(lanes: int) -> Exponential:
    """For x <= 0. Negligible results are zero, so that no slow subnormal number is made from them."""
    floats, (reduce, two_to) = Vec("f32", lanes), _parts(lanes)

    @inline
    def exp(x: Vector) -> Vector:
        _, power, r, rest = reduce(select(x < _NEGLIGIBLE, splat(floats, _GIVES_ZERO), x))
        whole = two_to(power)
        return fma(fma(rest, r * r, r * _C1), whole, whole)

    return exp


@cache
def sigmoid(lanes: int) -> Exponential:
    """1 / (1 + e^-x). It levels off at ±60, so that no overflow or subnormal number needs a case."""
    floats, (reduce, two_to) = Vec("f32", lanes), _parts(lanes)

    @inline
    def squash(x: Vector) -> Vector:
        least = splat(floats, _NEGLIGIBLE)
        _, power, r, rest = reduce(maximum(least, 0 - maximum(least, x)))
        whole = two_to(power)
        return 1 / (1 + fma(fma(rest, r * r, r * _C1), whole, whole))

    return squash
