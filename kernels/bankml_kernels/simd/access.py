"""Moving vectors to and from arrays.

An index is a tuple with an integer for each dimension, or one integer into a contiguous array seen as flat.
It counts the array's own elements, whatever the vector's are, and names where the vector starts. The last
axis must be contiguous. No bounds are checked.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from bankml_kernels.runtime.cpu import target_core
from bankml_kernels.simd.vector import Typed, Vec, call, named_vec, pick, require, same_vec


def _index_type(array: Any, index: Any) -> types.Type:
    require(isinstance(array, types.Array), f"expected an array, not {array}")
    parts = index.types if isinstance(index, types.BaseTuple) else (index,)
    whole = all(isinstance(part, types.Integer) for part in parts)
    flat = array.layout == "C" and isinstance(index, types.Integer)
    require(flat or (whole and len(parts) == array.ndim), f"{array} cannot be indexed by {index}")
    return types.UniTuple(types.intp, array.ndim) if isinstance(index, types.BaseTuple) else types.intp


def _pointer(context: Any, builder: ir.IRBuilder, kind: Any, array: Any, index: Any, to: ir.Type) -> ir.Value:
    view = context.make_array(kind)(context, builder, array)
    *outer, inner = cgutils.unpack_tuple(builder, index) if isinstance(index.type, ir.ArrayType) else [index]
    address = builder.bitcast(builder.gep(view.data, [inner]), cgutils.voidptr_t)
    for position, stride in zip(outer, cgutils.unpack_tuple(builder, view.strides), strict=False):
        address = builder.gep(address, [builder.mul(position, stride)])
    return builder.bitcast(address, to.as_pointer())


@intrinsic
def load(_: Any, vec_type: Any, array: Any, index: Any) -> Typed:
    """load(vec, array, index): the bytes at `index`, as a `vec`."""
    vec = named_vec(vec_type)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.load(_pointer(context, builder, array, values[1], values[2], vec.llvm), align=1)

    return vec(vec_type, array, _index_type(array, index)), emit


@intrinsic(prefer_literal=True)
def load_repeated(_: Any, vec_type: Any, array: Any, index: Any, nbytes: Any) -> Typed:
    """load_repeated(vec, array, index, nbytes): the `nbytes` at `index`, repeated to fill a `vec`."""
    vec = named_vec(vec_type)
    require(isinstance(nbytes, types.IntegerLiteral), "load_repeated needs a constant count of bytes")
    bits = 8 * nbytes.literal_value
    require(bits > 0 and vec.bits * vec.lanes % bits == 0, f"{bits // 8} bytes do not fill {vec} evenly")
    # Whole words, so that LLVM sees one broadcast and not a shuffle of bytes.
    word = min(bits, 64)
    source = ir.VectorType(ir.IntType(word), bits // word)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        words = builder.load(_pointer(context, builder, array, values[1], values[2], source), align=1)
        order = (lane % source.count for lane in range(vec.bits * vec.lanes // word))
        return builder.bitcast(pick(builder, order, words), vec.llvm)

    return vec(vec_type, array, _index_type(array, index), nbytes), emit


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Typed:
    """store(array, index, vector)"""
    vec, index_type = same_vec(value), _index_type(array, index)
    require(array.mutable, "cannot store into a read-only array")

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        builder.store(values[2], _pointer(context, builder, array, values[0], values[1], vec.llvm), align=1)

    return types.void(array, index_type, vec), emit


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Typed:
    """prefetch(array, index): starts to fetch that cache line. An index past the end is harmless."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        emit_prefetch(builder, _pointer(context, builder, array, values[0], values[1], ir.IntType(8)))

    return types.void(array, _index_type(array, index)), emit


def emit_prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Into the level-2 cache, but on Zen 5, which is faster with it in the first."""
    flags = 0, 3 if target_core() == "znver5" else 2, 1  # for reading, how near, and as data
    call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, *map(ir.IntType(32), flags)])


def on_stack(builder: ir.IRBuilder, vec: Vec, count: int) -> ir.Value:
    """The address of room for so many vectors, on a cache line."""
    with builder.goto_entry_block():
        memory = builder.alloca(ir.ArrayType(vec.llvm, count))
        memory.align = 64
    return builder.bitcast(memory, vec.llvm.as_pointer())


def array_at(
    context: Any, builder: ir.IRBuilder, kind: Any, address: ir.Value, shape: Any, strides: Any, itemsize: Any
) -> ir.Value:
    """An array that does not own its memory."""
    view = context.make_array(kind)(context, builder)
    data = builder.bitcast(address, view.data.type)
    context.populate_array(view, data=data, shape=shape, strides=strides, itemsize=itemsize, meminfo=None)
    return view._getvalue()


@intrinsic(prefer_literal=True)
def scratch(_: Any, vec_type: Any, count: Any) -> Typed:
    """scratch(vec, count): an uninitialised (count, lanes) array on the stack, for `load` and `store`.

    Where every index is a constant, as in `unrolled` loops, it lives in registers. Never return it.
    """
    vec: Vec = named_vec(vec_type)
    require(isinstance(count, types.IntegerLiteral), "scratch needs a constant count")
    kind, rows, itemsize = types.Array(vec.scalar, 2, "C"), count.literal_value, vec.bits // 8

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        shape = [cgutils.intp_t(rows), cgutils.intp_t(vec.lanes)]
        strides = [cgutils.intp_t(vec.lanes * itemsize), cgutils.intp_t(itemsize)]
        return array_at(context, builder, kind, on_stack(builder, vec, rows), shape, strides, itemsize)

    return kind(vec_type, count), emit
