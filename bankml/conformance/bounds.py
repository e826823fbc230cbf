"""Bounds checks that name the line and the index, for plain indexing and for SIMD loads and stores.

`install` changes Numba and the SIMD layer for good, so it is for a child process only. It touches only
functions compiled with `boundscheck`, which are never written to the on-disk cache.
"""

import ctypes
from collections.abc import Callable
from typing import Any, NoReturn

from llvmlite import ir
from numba.core import cgutils, errors

from bankml.conformance.child import on_line
from bankml_kernels.simd import access

_I64 = ir.IntType(64)
_REPORT_TYPE = ir.FunctionType(ir.VoidType(), [_I64] * 3)
_Report = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)


def install(fault: Callable[[str], NoReturn]) -> None:
    sites: list[tuple[str, str]] = []
    unchecked_pointer = access._pointer

    @_Report
    def report(site: int, index: int, length: int) -> None:
        problem, place = sites[site]
        fault(f"{problem.format(index=index, length=length)}, {place}")

    def require(builder: ir.IRBuilder, index: ir.Value, count: int, length: ir.Value, problem: str) -> None:
        """That `count` elements from `index` on lie within `length`."""
        statement = errors.loc_info["loc"]  # type: ignore[attr-defined]  # which Numba is now compiling
        sites.append((problem, on_line(statement.filename, statement.line)))
        before = builder.icmp_signed("<", index, _I64(0))
        beyond = builder.icmp_signed(">", index, builder.sub(length, _I64(count)))
        with cgutils.if_unlikely(builder, builder.or_(before, beyond)):
            address = _I64(ctypes.cast(report, ctypes.c_void_p).value)
            callee = builder.inttoptr(address, _REPORT_TYPE.as_pointer())
            builder.call(callee, [_I64(len(sites) - 1), index, length])

    def check_index(_: Any, builder: ir.IRBuilder, index: Any, length: Any, axis: Any = None) -> None:
        where = f"axis {axis}" if isinstance(axis, int) else "an axis"
        require(builder, index, 1, length, f"index {{index}} is outside {where}, of length {{length}}")

    def pointer(context: Any, builder: ir.IRBuilder, kind: Any, array: Any, index: Any, to: Any) -> Any:
        # A prefetch asks for a byte and not a vector, and may point anywhere.
        if context.enable_boundscheck and isinstance(to, ir.VectorType):
            view = context.make_array(kind)(context, builder, array)
            shape = cgutils.unpack_tuple(builder, view.shape)
            tupled = isinstance(index.type, ir.ArrayType)
            *outer, start = cgutils.unpack_tuple(builder, index) if tupled else [index]
            for axis, position in enumerate(outer):
                check_index(context, builder, position, shape[axis], axis)
            room, of = shape[-1], "a row"
            if kind.layout == "C":  # where a vector may run on into the next row
                room, of = view.nitems, "an array"
                for position, stride in zip(outer, cgutils.unpack_tuple(builder, view.strides), strict=False):
                    start = builder.add(start, builder.mul(position, builder.sdiv(stride, view.itemsize)))
            nbytes = context.get_abi_sizeof(to.element) * to.count
            count = -(-nbytes // context.get_abi_sizeof(context.get_data_type(kind.dtype)))
            problem = (
                f"a vector of {nbytes} bytes at element {{index}} leaves {of} of {{length}} {kind.dtype}"
            )
            require(builder, start, count, room, problem)
        return unchecked_pointer(context, builder, kind, array, index, to)

    cgutils.do_boundscheck, access._pointer = check_index, pointer
