"""Half precision by integer arithmetic. Without F16C, LLVM would call a library that may not be loaded."""

from llvmlite import ir

from bankml_kernels.runtime.cpu import target_features
from bankml_kernels.simd.vector import Vec

_FLOAT_INFINITY, _HALF_INFINITY, _HALF_NAN = 0x7F80_0000, 0x7C00, 0x7E00
_EXTRA_MANTISSA_BITS, _EXTRA_BIAS = 13, 112


def in_hardware() -> bool:
    return bool({"f16c", "neon"} & target_features())


def widen(builder: ir.IRBuilder, halves: ir.Value) -> ir.Value:
    shorts, words, floats = (Vec(element, halves.type.count).llvm for element in ("u16", "u32", "f32"))
    bits = builder.zext(builder.bitcast(halves, shorts), words)
    moved = builder.shl(builder.and_(bits, words(0x7FFF)), words(_EXTRA_MANTISSA_BITS))
    finite = builder.bitcast(builder.fmul(builder.bitcast(moved, floats), floats(2.0**_EXTRA_BIAS)), words)
    is_finite = builder.icmp_unsigned("<", moved, words(_HALF_INFINITY << _EXTRA_MANTISSA_BITS))
    magnitude = builder.select(is_finite, finite, builder.or_(moved, words(_FLOAT_INFINITY)))
    sign = builder.shl(builder.lshr(bits, words(15)), words(31))
    return builder.bitcast(builder.or_(sign, magnitude), floats)


def narrow(builder: ir.IRBuilder, values: ir.Value) -> ir.Value:
    """Rounds to nearest, ties to even."""
    shorts, words, halves = (Vec(element, values.type.count).llvm for element in ("u16", "u32", "f16"))
    bits = builder.bitcast(values, words)
    size = builder.and_(bits, words(0x7FFF_FFFF))

    odd = builder.and_(builder.lshr(size, words(_EXTRA_MANTISSA_BITS)), words(1))
    rebiased = builder.add(builder.sub(size, words((_EXTRA_BIAS << 23) - 0xFFF)), odd)
    result = builder.lshr(rebiased, words(_EXTRA_MANTISSA_BITS))
    # Floats from 0.5 up are spaced as subnormal halves are, so adding 0.5 does the rounding.
    shifted = builder.bitcast(builder.fadd(builder.bitcast(size, values.type), values.type(0.5)), words)
    special_cases = [
        ("<", (_EXTRA_BIAS + 1) << 23, builder.and_(shifted, words(0x7FF))),
        (">=", (_EXTRA_BIAS + 31) << 23, words(_HALF_INFINITY)),
        (">", _FLOAT_INFINITY, words(_HALF_NAN)),
    ]
    for comparison, limit, value in special_cases:
        result = builder.select(builder.icmp_unsigned(comparison, size, words(limit)), value, result)
    sign = builder.shl(builder.lshr(bits, words(31)), words(15))
    return builder.bitcast(builder.trunc(builder.or_(sign, result), shorts), halves)
