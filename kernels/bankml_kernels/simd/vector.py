"""The vector type, and the few pieces of LLVM IR that every verb is built from."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.extending import models, register_model

# For annotating kernels: vectors exist only in compiled code.
Vector = Any
Vectors = Any
# What an intrinsic's typing function returns: a signature, and the code to emit for it.
Typed = tuple[Any, Callable[..., Any]]

_FLOATS = {16: ir.HalfType(), 32: ir.FloatType(), 64: ir.DoubleType()}
_ELEMENTS = ("u8", "i8", "u16", "i16", "u32", "i32", "u64", "i64", "f16", "f32", "f64")


class Vec(types.Type):
    """`Vec("f32", 8)` is eight floats. One that is wider than a register is kept in several."""

    def __init__(self, element: str, lanes: int) -> None:
        if element not in _ELEMENTS or lanes < 1:
            raise ValueError(f"no vector of {lanes} x {element!r}; elements are {', '.join(_ELEMENTS)}")
        self.element, self.lanes = element, lanes
        self.bits = int(element[1:])
        self.is_float, self.is_signed = element[0] == "f", element[0] == "i"
        super().__init__(f"{element}x{lanes}")

    @property
    def llvm(self) -> ir.VectorType:
        return ir.VectorType(_FLOATS[self.bits] if self.is_float else ir.IntType(self.bits), self.lanes)

    @property
    def scalar(self) -> types.Type:
        """Numba has no half-precision scalars on a CPU, so f16 lanes have none."""
        require(self.element != "f16", "f16 vectors can only be loaded, stored and converted")
        return getattr(types, {"f": "float", "i": "int", "u": "uint"}[self.element[0]] + str(self.bits))


@register_model(Vec)
class _VecModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vec: Vec) -> None:
        super().__init__(manager, vec, vec.llvm)


def require(condition: bool, message: str) -> None:
    """Ill-typed IR can abort the process, so every verb checks its operands first."""
    if not condition:
        raise TypingError(message)


def named_vec(argument: Any) -> Vec:
    """The type given as an argument, as in `load(f32x8, ...)`."""
    vec: Any = getattr(argument, "instance_type", None)
    require(isinstance(vec, Vec), f"expected a vector type such as Vec('f32', 8), not {argument}")
    return vec


def same_vec(*operands: Any, elements: Sequence[str] = _ELEMENTS) -> Vec:
    vec = operands[0]
    alike = isinstance(vec, Vec) and vec.element in elements and all(other == vec for other in operands)
    require(alike, f"expected vectors of one type, of {' or '.join(elements)}, not {operands}")
    return vec


def call(builder: ir.IRBuilder, name: str, result: ir.Type, arguments: Sequence[ir.Value]) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def call_overloaded(builder: ir.IRBuilder, name: str, vec: Vec, arguments: Sequence[ir.Value]) -> ir.Value:
    suffix = f"v{vec.lanes}{'f' if vec.is_float else 'i'}{vec.bits}"
    return call(builder, f"llvm.{name}.{suffix}", vec.llvm, arguments)


def pick(builder: ir.IRBuilder, lanes: Iterable[int], a: ir.Value, b: ir.Value | None = None) -> ir.Value:
    """The given lanes of `a` followed by `b`."""
    order = list(lanes)
    return builder.shuffle_vector(a, a if b is None else b, ir.VectorType(ir.IntType(32), len(order))(order))


def join(builder: ir.IRBuilder, parts: Sequence[ir.Value]) -> ir.Value:
    """End to end. The count of parts is a power of two."""
    if len(parts) == 1:
        return parts[0]
    front, back = join(builder, parts[: len(parts) // 2]), join(builder, parts[len(parts) // 2 :])
    return pick(builder, range(2 * front.type.count), front, back)


def cut(builder: ir.IRBuilder, value: ir.Value, count: int) -> Iterator[ir.Value]:
    """The `count` parts that `join` would join."""
    lanes = value.type.count // count
    return (pick(builder, range(lanes * part, lanes * (part + 1)), value) for part in range(count))


def piecewise(builder: ir.IRBuilder, count: int, values: Any, emit: Callable[..., ir.Value]) -> ir.Value:
    """For vectors of `count` registers. `emit` gets a register of each of `values` at a time."""
    registers = zip(*(cut(builder, value, count) for value in values), strict=True)
    return join(builder, [emit(operands) for operands in registers])


def repeat_scalar(context: Any, builder: ir.IRBuilder, vec: Vec, value: ir.Value, source: Any) -> ir.Value:
    element = context.cast(builder, value, source, vec.scalar)
    single = builder.insert_element(ir.VectorType(element.type, 1)(None), element, ir.IntType(32)(0))
    return pick(builder, [0] * vec.lanes, single)
