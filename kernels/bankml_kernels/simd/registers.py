"""A few vectors on the stack that read as variables: `sums[i] = fma(a, b, sums[i])`."""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

from bankml_kernels.simd.access import on_stack
from bankml_kernels.simd.vector import Typed, Vec, named_vec, require

_I16, _I32, _I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)


class Registers(types.Type):
    def __init__(self, vec: Vec) -> None:
        self.vec = vec
        super().__init__(f"vectors of {vec}")


@register_model(Registers)
class _RegistersModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Registers) -> None:
        super().__init__(manager, kind, kind.vec.llvm.as_pointer())


@intrinsic(prefer_literal=True)
def vectors(_: Any, vec_type: Any, count: Any) -> Typed:
    """vectors(vec, count): that many, all zero. Where every index is a constant, they live in registers.

    No bounds are checked. Never return them.
    """
    vec = named_vec(vec_type)
    require(isinstance(count, types.IntegerLiteral), "vectors needs a constant count")

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        first = on_stack(builder, vec, count.literal_value)
        for index in range(count.literal_value):
            builder.store(vec.llvm(None), builder.gep(first, [_I64(index)]), align=_alignment(vec))
        return first

    return Registers(vec)(vec_type, count), emit


def _alignment(vec: Vec) -> int:
    size = vec.bits * vec.lanes // 8
    return min(64, size & -size)


@infer_global(operator.getitem)
class _Get(AbstractTemplate):
    def generic(self, arguments: tuple[Any, ...], _: Any) -> Any:
        kind, index = arguments
        fits = isinstance(kind, Registers) and isinstance(index, types.Integer)
        return kind.vec(kind, types.intp) if fits else None


@infer_global(operator.setitem)
class _Set(AbstractTemplate):
    def generic(self, arguments: tuple[Any, ...], _: Any) -> Any:
        kind, index, value = arguments
        fits = isinstance(kind, Registers) and isinstance(index, types.Integer) and value == kind.vec
        return types.none(kind, types.intp, value) if fits else None


@lower_builtin(operator.getitem, Registers, types.intp)
def _get(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
    return builder.load(builder.gep(values[0], [values[1]]), align=_alignment(signature.return_type))


@lower_builtin(operator.setitem, Registers, types.intp, Vec)
def _set(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
    builder.store(values[2], builder.gep(values[0], [values[1]]), align=_alignment(signature.args[2]))
    return context.get_dummy_value()


@intrinsic
def gather(_: Any, table: Any, places: Any, index: Any, half: Any) -> Typed:
    """gather(u32 table, vectors, index, half): a lane for each 16-bit place in those halves of 16 bytes.

    By scalar loads. AMD's gathers are slower, and so is taking lanes from a register.
    """
    require(isinstance(places, Registers) and places.vec.bits == 32, f"expected 32-bit vectors, not {places}")
    require(isinstance(table, types.Array) and table.dtype == types.uint32, f"{table} is no table of uint32")
    vec = places.vec

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        entries, result = context.make_array(table)(context, builder, values[0]).data, vec.llvm(None)
        shorts = builder.bitcast(builder.gep(values[1], [values[2]]), _I16.as_pointer())
        # LLVM cannot see through this, or it would take the lanes from the register after all.
        shorts = builder.asm(ir.FunctionType(shorts.type, [shorts.type]), "", "=r,0", [shorts], True)
        shorts = builder.gep(shorts, [builder.mul(values[3], _I64(4))])
        for lane in range(vec.lanes):
            place = builder.zext(builder.load(builder.gep(shorts, [_I64(lane // 4 * 8 + lane % 4)])), _I64)
            result = builder.insert_element(result, builder.load(builder.gep(entries, [place])), _I32(lane))
        return result

    return vec(table, places, types.intp, types.intp), emit
