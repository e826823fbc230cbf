"""Verbs that are one x86 instruction, and that LLVM would not find by itself.

Each uses the widest form that the target has, as often as the vector needs. So a kernel shaped for AVX-512
also runs, slowly, on AVX2, which is how its logic is tested there. With no form at all, typing fails.
`lookup_bytes` and `dot_word_pairs` also run on ARM.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from bankml_kernels.runtime.cpu import target_features
from bankml_kernels.simd.vector import (
    Typed,
    Vec,
    call,
    call_overloaded,
    cut,
    pick,
    piecewise,
    require,
    same_vec,
)

# For each verb: register bits, the features needed, and LLVM's name. Widest first.
_FORMS = {
    "lookup_bytes": [(512, {"avx512bw"}, "avx512.pshuf.b.512"), (256, {"avx2"}, "avx2.pshuf.b")],
    "dot_byte_pairs": [(512, {"avx512bw"}, "avx512.pmaddubs.w.512"), (256, {"avx2"}, "avx2.pmadd.ub.sw")],
    "dot_word_pairs": [(512, {"avx512bw"}, "avx512.pmaddw.d.512"), (256, {"avx2"}, "avx2.pmadd.wd")],
    "copy_sign": [(256, {"avx2"}, "avx2.psign.b")],
    "dot_bf16_pairs": [(512, {"avx512bf16"}, "avx512bf16.dpbf16ps.512")],
    "dot_byte_quads": [
        (512, {"avx512vnni"}, "avx512.vpdpbusd.512"),
        (256, {"avx512vnni", "avx512vl"}, "avx512.vpdpbusd.256"),
        (256, {"avxvnni"}, "avx512.vpdpbusd.256"),
    ],
}


def _native(verb: str, result: Vec, *operands: Vec) -> Callable[..., ir.Value] | None:
    size = result.bits * result.lanes
    require(all(vec.bits * vec.lanes == size for vec in operands), f"{verb}: {operands} differ in size")
    for bits, features, name in _FORMS[verb]:
        if features <= target_features() and size % bits == 0 and (size // bits).bit_count() == 1:
            return _in_pieces(f"llvm.x86.{name}", result, size // bits)
    return None


def _in_pieces(name: str, result: Vec, pieces: int) -> Callable[..., ir.Value]:
    returned = Vec(result.element, result.lanes // pieces).llvm

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return piecewise(builder, pieces, values, partial(call, builder, name, returned))

    return emit


def _on_arm(emit: Callable[..., ir.Value], result: Vec, *operands: Vec) -> Typed:
    size = result.bits * result.lanes
    alike = all(vec.bits * vec.lanes == size for vec in operands)
    require(alike and size >= 128 and size.bit_count() == 1, f"{operands} are not as many whole registers")
    return result(*operands), lambda context, builder, signature, values: emit(builder, *values)


def _tbl(builder: ir.IRBuilder, table: ir.Value, indices: ir.Value) -> ir.Value:
    indices = builder.and_(indices, indices.type(0x8F - 256))  # x86 ignores the other bits
    tbl = partial(call, builder, "llvm.aarch64.neon.tbl1.v16i8", Vec("u8", 16).llvm)
    return piecewise(builder, table.type.count // 16, (table, indices), tbl)


def _word_pairs(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    wide = Vec("i32", a.type.count).llvm
    products = builder.mul(builder.sext(a, wide), builder.sext(b, wide))
    return builder.add(*(pick(builder, range(first, wide.count, 2), products) for first in (0, 1)))


def _instruction(verb: str, result: Vec, *operands: Vec) -> Typed:
    emit: Any = _native(verb, result, *operands)
    require(emit is not None, f"{verb} on {operands[0]} needs AVX2 and whole registers")
    return result(*operands), emit


@intrinsic
def lookup_bytes(_: Any, table: Any, indices: Any) -> Typed:
    """lookup_bytes(table, indices): each byte picks from its own 16 bytes of the table (pshufb)."""
    vec, places = same_vec(table, elements=("u8", "i8")), same_vec(indices, elements=("u8", "i8"))
    if "neon" in target_features():
        return _on_arm(_tbl, vec, vec, places)
    return _instruction("lookup_bytes", vec, vec, places)


@intrinsic
def dot_byte_pairs(_: Any, unsigned: Any, signed: Any) -> Typed:
    """dot_byte_pairs(u8s, i8s): i16 sums of two neighbouring products, which saturate (pmaddubsw)."""
    a, b = same_vec(unsigned, elements=("u8",)), same_vec(signed, elements=("i8",))
    return _instruction("dot_byte_pairs", Vec("i16", a.lanes // 2), a, b)


@intrinsic
def dot_word_pairs(_: Any, a: Any, b: Any) -> Typed:
    """dot_word_pairs(i16s, i16s): i32 sums of two neighbouring products (pmaddwd)."""
    vec = same_vec(a, b, elements=("i16",))
    if "neon" in target_features():
        return _on_arm(_word_pairs, Vec("i32", vec.lanes // 2), vec, vec)
    return _instruction("dot_word_pairs", Vec("i32", vec.lanes // 2), vec, vec)


@intrinsic
def copy_sign(_: Any, values: Any, signs: Any) -> Typed:
    """copy_sign(i8s, signs): negated where the sign is negative, and zero where it is zero (psignb)."""
    vec = same_vec(values, signs, elements=("i8",))
    return _instruction("copy_sign", vec, vec, vec)


class _Bfloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _Bfloat()  # the only one, as types are compared


@intrinsic
def dot_bf16_pairs(_: Any, total: Any, a: Any, b: Any) -> Typed:
    """dot_bf16_pairs(f32s, u32s, u32s): each lane gains two products of BF16 (vdpbf16ps), the high first.

    The instruction takes subnormal numbers for zero, and the two fmas that stand in for it do not.
    """
    vec, pairs = same_vec(total, elements=("f32",)), same_vec(a, b, elements=("u32",))
    native = _native("dot_bf16_pairs", vec, vec, pairs, pairs)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        total, *words = values
        if native:
            brains = [builder.bitcast(word, ir.VectorType(_BFLOAT, 2 * vec.lanes)) for word in words]
            return native(context, builder, signature, [total, *brains])
        for method, operand in (builder.and_, -65536), (builder.shl, 16):
            factors = [builder.bitcast(method(word, pairs.llvm(operand)), vec.llvm) for word in words]
            total = call_overloaded(builder, "fma", vec, [*factors, total])
        return total

    return vec(vec, pairs, pairs), emit


@intrinsic
def dot_byte_quads(_: Any, total: Any, unsigned: Any, signed: Any) -> Typed:
    """dot_byte_quads(i32s, u8s, i8s): each lane gains four products (vpdpbusd). Slow without VNNI."""
    vec = same_vec(total, elements=("i32",))
    operands = vec, same_vec(unsigned, elements=("u8",)), same_vec(signed, elements=("i8",))

    return vec(*operands), _native("dot_byte_quads", vec, *operands) or spelled_out_quads(*operands)


def spelled_out_quads(sums: Vec, left: Vec, right: Vec) -> Callable[..., ir.Value]:
    """As two products of 16-bit pairs: of the even bytes, and of the odd ones."""
    shorts = Vec("i16", 2 * sums.lanes)
    native = _native("dot_word_pairs", sums, shorts, shorts)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        total, *octets = values
        for shift in 8, 0:
            moved = (builder.shl(builder.bitcast(value, shorts.llvm), shorts.llvm(shift)) for value in octets)
            pair = [
                (builder.ashr if vec.is_signed else builder.lshr)(value, shorts.llvm(8))
                for vec, value in zip((left, right), moved, strict=True)
            ]
            products = native(context, builder, None, pair) if native else _word_pairs(builder, *pair)
            total = builder.add(total, products)
        return total

    return emit


def _lane_by_lane(builder: ir.IRBuilder, table: ir.Value, indices: ir.Value) -> ir.Value:
    result, last = ir.VectorType(table.type.element, indices.type.count)(None), table.type.count - 1
    for lane in map(ir.IntType(32), range(indices.type.count)):
        entry = builder.and_(builder.extract_element(indices, lane), indices.type.element(last))
        result = builder.insert_element(result, builder.extract_element(table, entry), lane)
    return result


@intrinsic
def lookup_floats(_: Any, table: Any, indices: Any) -> Typed:
    """lookup_floats(f32x16, u32x16): the low four bits of a lane pick an entry (vpermps; AVX-512)."""
    require((table, indices) == (Vec("f32", 16), Vec("u32", 16)), "lookup_floats takes f32x16 and u32x16")

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        if "avx512f" in target_features():
            return call(builder, "llvm.x86.avx512.permvar.sf.512", table.llvm, values)
        return _lane_by_lane(builder, *values)

    return table(table, indices), emit


def _word_gatherer(module: ir.Module, table: Vec) -> ir.Function:
    """Out of line, as a kernel with every lane of every lookup spelled out would take minutes to compile."""
    words, name = Vec(table.element, 32).llvm, f"bankml_lookup_{table.lanes}_words"
    function = cgutils.get_or_insert_function(module, ir.FunctionType(words, [table.llvm, words]), name)
    if function.is_declaration:
        function.linkage = "internal"
        function.attributes.add("noinline")
        builder = ir.IRBuilder(function.append_basic_block())
        builder.ret(_lane_by_lane(builder, *function.args))
    return function


@intrinsic
def lookup_words(_: Any, table: Any, indices: Any) -> Typed:
    """lookup_words(i16x32 or i16x64, u16x32): a lane's low five or six bits pick (vpermw; AVX-512)."""
    words = Vec("i16", 32)
    fits = table in (words, Vec("i16", 64)) and indices == Vec("u16", 32)
    require(fits, "lookup_words takes i16x32 or i16x64, and u16x32")

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        if "avx512bw" not in target_features():
            return builder.call(_word_gatherer(builder.module, table), values)
        if table == words:
            return call(builder, "llvm.x86.avx512.permvar.hi.512", words.llvm, values)
        low, high = cut(builder, values[0], 2)
        return call(builder, "llvm.x86.avx512.vpermi2var.hi.512", words.llvm, [low, values[1], high])

    return words(table, indices), emit


@intrinsic
def pin(_: Any, value: Any) -> Typed:
    """pin(v): `v`, worked out here and held in registers. Emits no instruction.

    LLVM regroups integer sums, and then runs out of registers. It cannot see through this.
    """
    vec = same_vec(value)
    size = vec.bits * vec.lanes
    register = 512 if "avx512f" in target_features() and size % 512 == 0 else 256
    if "avx2" not in target_features() or size % register or size.bit_count() != 1:
        return vec(vec), lambda context, builder, signature, values: values[0]
    piece = Vec(vec.element, register // vec.bits).llvm

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        identity = partial(builder.asm, ir.FunctionType(piece, [piece]), "", "=v,0", side_effect=True)
        return piecewise(builder, size // register, values, identity)

    return vec(vec), emit
