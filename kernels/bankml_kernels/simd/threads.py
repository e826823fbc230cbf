"""What the thread pool needs of LLVM: atomics on an int64 array, a clock, and calls by address."""

import time
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from bankml_kernels.runtime.cpu import target_features
from bankml_kernels.simd.access import emit_prefetch
from bankml_kernels.simd.vector import Typed, call

_I32, _I64 = ir.IntType(32), ir.IntType(64)
# entry(frame, first, last) -> Numba's status code
ENTRY_TYPE = ir.FunctionType(_I32, [_I64.as_pointer(), _I64, _I64])


def _atomic(result: types.Type, array: Any, operands: int, emit: Any) -> Typed:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        data = context.make_array(array)(context, builder, values[0]).data
        return emit(builder, builder.gep(data, [values[1]]), *values[2:])

    return result(array, types.intp, *[types.int64] * operands), lower


@intrinsic
def atomic_load(_: Any, array: Any, index: Any) -> Typed:
    return _atomic(types.int64, array, 0, lambda builder, at: builder.load_atomic(at, "seq_cst", 8))


@intrinsic
def atomic_add(_: Any, array: Any, index: Any, amount: Any) -> Typed:
    return _atomic(types.int64, array, 1, lambda builder, at, n: builder.atomic_rmw("add", at, n, "seq_cst"))


@intrinsic
def compare_and_swap(_: Any, array: Any, index: Any, expected: Any, new: Any) -> Typed:
    def emit(builder: ir.IRBuilder, *operands: ir.Value) -> ir.Value:
        return builder.extract_value(builder.cmpxchg(*operands, "seq_cst"), 1)

    return _atomic(types.boolean, array, 2, emit)


@intrinsic
def pause(_: Any) -> Typed:
    """Tells the core that this is a spin loop."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        if "sse2" in target_features():
            call(builder, "llvm.x86.sse2.pause", ir.VoidType(), [])

    return types.void(), emit


@intrinsic
def yield_core(_: Any) -> Typed:
    return types.int32(), lambda context, builder, *_: call(builder, "sched_yield", _I32, [])


@intrinsic
def nanoseconds(_: Any) -> Typed:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        timespec = cgutils.alloca_once(builder, _I64, size=2)
        call(builder, "clock_gettime", _I32, [_I32(time.CLOCK_MONOTONIC), timespec])
        seconds, rest = (builder.load(builder.gep(timespec, [_I64(field)])) for field in (0, 1))
        return builder.add(builder.mul(seconds, _I64(10**9)), rest)

    return types.int64(), emit


@intrinsic
def call_entry(_: Any, entry: Any, frame: Any, first: Any, last: Any) -> Typed:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        function = builder.inttoptr(values[0], ENTRY_TYPE.as_pointer())
        return builder.call(function, [builder.inttoptr(values[1], _I64.as_pointer()), *values[2:]])

    return types.int32(*[types.int64] * 4), emit


@intrinsic
def prefetch_address(_: Any, address: Any) -> Typed:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        emit_prefetch(builder, builder.inttoptr(values[0], cgutils.voidptr_t))

    return types.void(types.int64), emit


@intrinsic
def int64_pointer(_: Any, address: Any) -> Typed:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.inttoptr(values[0], _I64.as_pointer())

    return types.CPointer(types.int64)(types.int64), emit
