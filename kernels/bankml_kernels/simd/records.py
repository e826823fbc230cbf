"""One token's view of a batch."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from bankml_kernels.simd.access import array_at
from bankml_kernels.simd.vector import Typed, require


def _row_type(kind: Any) -> types.Type:
    if isinstance(kind, types.BaseTuple):
        return types.BaseTuple.from_types([*map(_row_type, kind)], getattr(kind, "instance_class", None))
    require(isinstance(kind, types.Array) and kind.ndim == 2, f"expected 2-D arrays, not {kind}")
    return kind.copy(ndim=1, layout="C")


def _row(context: Any, builder: ir.IRBuilder, kind: Any, value: ir.Value, index: ir.Value) -> ir.Value:
    if isinstance(kind, types.BaseTuple):
        members = zip(kind, cgutils.unpack_tuple(builder, value), strict=True)
        rows = [_row(context, builder, *member, index) for member in members]
        return context.make_tuple(builder, _row_type(kind), rows)
    whole = context.make_array(kind)(context, builder, value)
    offset = builder.mul(index, builder.extract_value(whole.strides, 0))
    start, length = cgutils.pointer_add(builder, whole.data, offset), builder.extract_value(whole.shape, 1)
    return array_at(context, builder, _row_type(kind), start, [length], [whole.itemsize], whole.itemsize)


@intrinsic
def row_of(_: Any, batch: Any, index: Any) -> Typed:
    """row_of(batch, i): `batch[i]`, known to be contiguous; of a tuple of arrays, that row of each."""
    return _row_type(batch)(batch, types.intp), lambda context, builder, _, values: _row(
        context, builder, batch, *values
    )
