"""Entry points that call any jitted function from a frame of 64-bit words, with no Python in between.

A frame holds the function's address and then its arguments: a scalar as one word; an array as its address,
shape and strides, and, if it is split among threads, the length of one item; a tuple as its members.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from bankml_kernels.simd.access import array_at
from bankml_kernels.simd.threads import ENTRY_TYPE

_I64 = ir.IntType(64)
_serial_numbers = count()


@dataclass(frozen=True)
class Parameter:
    kind: types.Type
    split_axis: int | None = None
    members: tuple["Parameter", ...] = ()


@cache
@global_compiler_lock
def entry_address(parameters: tuple[Parameter, ...]) -> int:
    """Of an entry for functions that take these parameters and return nothing."""
    context, name = cpu_target.target_context, f"bankml_entry_{next(_serial_numbers)}"
    module = context.create_module(name)
    entry = ir.Function(module, ENTRY_TYPE, name)
    builder = ir.IRBuilder(entry.append_basic_block())
    frame, first, last = entry.args
    words = (builder.load(builder.gep(frame, [_I64(index)])) for index in count())

    kinds = [parameter.kind for parameter in parameters]
    callee = builder.inttoptr(
        next(words), context.call_conv.get_function_type(types.none, kinds).as_pointer()
    )
    library = context.codegen().create_library(name)
    with context.push_code_library(library):
        values = [_unpack(context, builder, parameter, words, first, last) for parameter in parameters]
    status, _ = context.call_conv.call_function(builder, callee, types.none, kinds, values)
    builder.ret(builder.zext(status.is_error, ENTRY_TYPE.return_type))

    library.add_ir_module(module)
    return int(library.get_pointer_to_function(name))


def _unpack(
    context: Any, builder: ir.IRBuilder, parameter: Parameter, words: Iterator[Any], first: Any, last: Any
) -> ir.Value:
    kind = parameter.kind
    if isinstance(kind, types.BaseTuple):
        members = [_unpack(context, builder, member, words, first, last) for member in parameter.members]
        return context.make_tuple(builder, kind, members)
    if isinstance(kind, types.Float):
        return context.cast(builder, builder.bitcast(next(words), ir.DoubleType()), types.float64, kind)
    if not isinstance(kind, types.Array):
        return context.cast(builder, next(words), types.int64, kind)

    address = next(words)
    shape, strides = ([next(words) for _ in range(kind.ndim)] for _ in range(2))
    if (axis := parameter.split_axis) is not None:
        unit = next(words)
        start, end = builder.mul(first, unit), builder.mul(last, unit)
        end = builder.select(builder.icmp_signed("<", end, shape[axis]), end, shape[axis])
        address = builder.add(address, builder.mul(start, strides[axis]))
        shape[axis] = builder.sub(end, start)
    element = context.get_data_type(kind.dtype)
    data = builder.inttoptr(address, element.as_pointer())
    return array_at(context, builder, kind, data, shape, strides, context.get_abi_sizeof(element))
