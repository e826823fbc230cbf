"""Verbs that mean the same on every CPU: making, converting and rearranging vectors, and float maths."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from bankml_kernels.simd import half
from bankml_kernels.simd.vector import (
    Typed,
    Vec,
    call,
    call_overloaded,
    cut,
    join,
    named_vec,
    pick,
    repeat_scalar,
    require,
    same_vec,
)

_FLOATS = ("f32", "f64")


def _simply(emit: Callable[..., ir.Value]) -> Callable[..., ir.Value]:
    return lambda context, builder, signature, values: emit(builder, *values)


@intrinsic
def splat(_: Any, vec_type: Any, value: Any) -> Typed:
    """splat(vec, scalar): the scalar in every lane."""
    vec = named_vec(vec_type)
    require(isinstance(value, types.Number), f"expected a number, not {value}")
    return vec(vec_type, value), lambda context, builder, _, values: repeat_scalar(
        context, builder, vec, values[1], value
    )


@intrinsic
def bitcast(_: Any, vec_type: Any, value: Any) -> Typed:
    """bitcast(vec, vector): the same bits, read as a `vec`."""
    vec, source = named_vec(vec_type), same_vec(value)
    require(vec.bits * vec.lanes == source.bits * source.lanes, f"{source} and {vec} differ in size")
    return vec(vec_type, source), _simply(lambda builder, _, a: builder.bitcast(a, vec.llvm))


def _conversion(source: Vec, target: Vec) -> str:
    if source.is_float != target.is_float:
        whole = target if source.is_float else source
        return ("fpto{}i" if source.is_float else "{}itofp").format("s" if whole.is_signed else "u")
    if source.bits == target.bits:
        return "bitcast"
    if source.bits > target.bits:
        return "fptrunc" if source.is_float else "trunc"
    return "fpext" if source.is_float else "sext" if source.is_signed else "zext"


@intrinsic
def convert(_: Any, vec_type: Any, value: Any) -> Typed:
    """convert(vec, vector): the same numbers, as C casts them. A float must fit its integer."""
    vec, source = named_vec(vec_type), same_vec(value)
    require(vec.lanes == source.lanes, f"{source} and {vec} differ in lanes")
    if "f16" in (source.element, vec.element):
        require({source.element, vec.element} == {"f16", "f32"}, "f16 converts to and from f32 only")
        if not half.in_hardware():
            by_bits = half.narrow if vec.element == "f16" else half.widen
            return vec(vec_type, source), _simply(lambda builder, _, a: by_bits(builder, a))
    how = _conversion(source, vec)
    return vec(vec_type, source), _simply(lambda builder, _, a: getattr(builder, how)(a, vec.llvm))


@intrinsic
def concat(_: Any, front: Any, back: Any) -> Typed:
    """concat(a, b): twice the lanes. Free when each is a whole register."""
    vec = same_vec(front, back)
    return Vec(vec.element, 2 * vec.lanes)(vec, vec), _simply(lambda builder, *parts: join(builder, parts))


@intrinsic
def halves(_: Any, value: Any) -> Typed:
    """halves(v): the two that `concat` would join."""
    vec = same_vec(value)
    require(vec.lanes % 2 == 0, f"{vec} has no halves")

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return context.make_tuple(builder, signature.return_type, [*cut(builder, values[0], 2)])

    return types.UniTuple(Vec(vec.element, vec.lanes // 2), 2)(vec), emit


@intrinsic
def interleave(_: Any, first: Any, second: Any) -> Typed:
    """interleave(a, b): alternating lanes, from the low and from the high half of each 16 bytes."""
    vec = same_vec(first, second)
    group = 128 // vec.bits
    require(vec.lanes % group == 0, f"{vec} is not a multiple of 16 bytes")

    def order(offset: int) -> list[int]:
        starts = range(offset, vec.lanes, group)
        return [start + i + side for start in starts for i in range(group // 2) for side in (0, vec.lanes)]

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        parts = [pick(builder, order(offset), *values) for offset in (0, group // 2)]
        return context.make_tuple(builder, signature.return_type, parts)

    return types.UniTuple(vec, 2)(vec, vec), emit


@intrinsic
def select(_: Any, mask: Any, chosen: Any, otherwise: Any) -> Typed:
    """select(mask, a, b): `a` in the lanes where a comparison held, else `b`."""
    vec, test = same_vec(chosen, otherwise), same_vec(mask)
    require(test.is_signed and test.lanes == vec.lanes, f"{test} is no mask for {vec}")
    return vec(test, vec, vec), _simply(
        lambda builder, m, a, b: builder.select(builder.icmp_signed("<", m, test.llvm(None)), a, b)
    )


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Typed:
    """fma(a, b, c): a * b + c with one rounding. Takes vectors, or float32 scalars."""
    if a == b == c == types.float32:
        return a(a, b, c), _simply(lambda builder, *xs: call(builder, "llvm.fma.f32", ir.FloatType(), xs))
    vec = same_vec(a, b, c, elements=_FLOATS)
    return vec(vec, vec, vec), _simply(lambda builder, *xs: call_overloaded(builder, "fma", vec, xs))


@intrinsic
def rint(_: Any, value: Any) -> Typed:
    """rint(v): the nearest whole number, ties to even."""
    vec = same_vec(value, elements=_FLOATS)
    return vec(vec), _simply(lambda builder, a: call_overloaded(builder, "rint", vec, [a]))


@intrinsic
def absolute(_: Any, value: Any) -> Typed:
    """absolute(v). The most negative integer keeps its bits, which read as unsigned are its magnitude."""
    vec = same_vec(value, elements=(*_FLOATS, "i8", "i16", "i32"))
    name, flags = ("fabs", []) if vec.is_float else ("abs", [ir.IntType(1)(0)])
    return vec(vec), _simply(lambda builder, a: call_overloaded(builder, name, vec, [a, *flags]))


def _larger(builder: ir.IRBuilder, vec: Vec, a: ir.Value, b: ir.Value) -> ir.Value:
    integers = builder.icmp_signed if vec.is_signed else builder.icmp_unsigned
    return builder.select((builder.fcmp_ordered if vec.is_float else integers)(">", a, b), a, b)


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Typed:
    """maximum(a, b): `a if a > b else b` in each lane, so a NaN gives `b`."""
    vec = same_vec(a, b)
    return vec(vec, vec), _simply(lambda builder, x, y: _larger(builder, vec, x, y))


def _fold(value: Any, combine: Callable[..., ir.Value]) -> Typed:
    vec = same_vec(value)
    require(vec.lanes.bit_count() == 1, f"{vec} cannot be folded in halves")

    def emit(builder: ir.IRBuilder, a: ir.Value) -> ir.Value:
        while a.type.count > 1:
            a = combine(builder, vec, *cut(builder, a, 2))
        return builder.extract_element(a, ir.IntType(32)(0))

    return vec.scalar(vec), _simply(emit)


@intrinsic
def sum_lanes(_: Any, value: Any) -> Typed:
    """sum_lanes(v): folds in halves. For eight lanes that is ((0+4)+(2+6)) + ((1+5)+(3+7)), as in ggml."""
    return _fold(value, lambda builder, vec, a, b: (builder.fadd if vec.is_float else builder.add)(a, b))


@intrinsic
def max_lanes(_: Any, value: Any) -> Typed:
    """max_lanes(v): the largest lane."""
    return _fold(value, _larger)
