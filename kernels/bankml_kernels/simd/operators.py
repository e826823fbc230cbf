"""Python's operators on vectors. A scalar operand is repeated; floats are never fused or reordered.

`>>` follows the element's sign. A comparison gives signed integers with all bits set where it holds.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from bankml_kernels.simd.vector import Vec, repeat_scalar

# The builder's method for float, signed and unsigned elements.
_ARITHMETIC = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "truediv": ("fdiv", None, None),
    "and": (None, "and_", "and_"),
    "or": (None, "or_", "or_"),
    "xor": (None, "xor", "xor"),
    "lshift": (None, "shl", "shl"),
    "rshift": (None, "ashr", "lshr"),
}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


def _by_element(vec: Vec, choices: tuple[Any, Any, Any]) -> Any:
    return choices["fiu".index(vec.element[0])]


def _common_vec(a: Any, b: Any) -> Vec | None:
    vec, other = (a, b) if isinstance(a, Vec) else (b, a)
    if not isinstance(vec, Vec) or vec.element == "f16":
        return None
    scalars = (types.Integer, types.Float) if vec.is_float else types.Integer
    return vec if other == vec or isinstance(other, scalars) else None


def _define(name: str, result_of: Callable[[Vec], Vec | None], emit: Callable[..., ir.Value]) -> None:
    function = getattr(operator, f"__{name}__")

    @infer_global(function)
    class Typing(AbstractTemplate):
        def generic(self, arguments: tuple[Any, ...], _: Any) -> Any:
            vec = _common_vec(*arguments)
            result = vec and result_of(vec)
            return result and result(*map(types.unliteral, arguments))

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        vec = next(kind for kind in signature.args if isinstance(kind, Vec))
        operands = [
            value if kind == vec else repeat_scalar(context, builder, vec, value, kind)
            for value, kind in zip(values, signature.args, strict=True)
        ]
        return emit(builder, vec, *operands)

    for kinds in (Vec, Vec), (Vec, types.Number), (types.Number, Vec):
        lower_builtin(function, *kinds)(lower)


def _define_arithmetic(name: str, methods: tuple[Any, Any, Any]) -> None:
    _define(
        name,
        lambda vec: vec if _by_element(vec, methods) else None,
        lambda builder, vec, a, b: getattr(builder, _by_element(vec, methods))(a, b),
    )


def _mask_of(vec: Vec) -> Vec:
    return Vec(f"i{vec.bits}", vec.lanes)


def _define_comparison(name: str, symbol: str) -> None:
    def emit(builder: ir.IRBuilder, vec: Vec, a: ir.Value, b: ir.Value) -> ir.Value:
        floats = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        compare = _by_element(vec, (floats, builder.icmp_signed, builder.icmp_unsigned))
        return builder.sext(compare(symbol, a, b), _mask_of(vec).llvm)

    _define(name, _mask_of, emit)


for _name, _methods in _ARITHMETIC.items():
    _define_arithmetic(_name, _methods)
    _define_arithmetic(f"i{_name}", _methods)
for _name, _symbol in _COMPARISONS.items():
    _define_comparison(_name, _symbol)
