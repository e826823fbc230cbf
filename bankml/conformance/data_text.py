"""Constants as the expressions that make them: containers, arrays, named tuples, enums and types."""

from collections import namedtuple
from collections.abc import Mapping
from enum import Enum, EnumType
from functools import _lru_cache_wrapper, lru_cache, partial
from types import FunctionType, SimpleNamespace
from typing import Any, Protocol

import numba
import numpy as np
from numba.core import types
from numba.core.types import containers
from numba.core.types.misc import CPointer
from numba.core.typing import Signature

from bankml.conformance.literals import PLAIN, array_text, dtype_text, enclosed
from bankml.conformance.origins import is_users
from bankml.conformance.refusals import RefusedError, refusal_of
from bankml_kernels.simd import Vec

_BRACKETS: dict[type, tuple[str, str]] = {tuple: ("(", ")"), list: ("[", "]"), set: ("{", "}")}
_NO_CLASSES = "and only named tuples and enums without methods are written. Use one, and functions of it"


class Writer(Protocol):
    """The module that is being written. It imports or defines whatever an expression names."""

    def expression(self, value: Any) -> str: ...

    def call(self, function: Any, /, *arguments: Any, **options: Any) -> str: ...


def is_data(value: Any) -> bool:
    """Whether it is written out, and not imported."""
    if isinstance(value, type):
        return is_users(value)
    if isinstance(value, _lru_cache_wrapper):
        return is_users(value.__wrapped__)
    held = np.ndarray | np.generic | np.dtype | types.Type | Signature | Enum | SimpleNamespace | partial
    holders = tuple | list | Mapping | set | frozenset | bytearray
    return type(value) in PLAIN or isinstance(value, held | holders) or is_users(type(value))


def data_text(writer: Writer, value: Any) -> str:
    kind = type(value)
    if kind is np.ndarray or isinstance(value, np.generic):
        return array_text(value, writer.expression(np))
    if isinstance(value, np.dtype):
        text = dtype_text(value, numpy := writer.expression(np))
        return text if text.endswith(")") else f"{numpy}.dtype({text})"
    if isinstance(value, types.Type | Signature):
        return _numba_type(writer, value)
    if isinstance(value, type):
        return _class(writer, value)
    if isinstance(value, Enum):
        return f"{writer.expression(kind)}({writer.expression(value.value)})"
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return writer.call(kind, *value)
    if kind is dict:
        pairs = (f"{writer.expression(key)}: {writer.expression(held)}" for key, held in value.items())
        return enclosed("{", pairs, "}")
    if kind in (frozenset, bytearray) or (kind is set and not value):
        return writer.call(kind, bytes(value) if kind is bytearray else sorted(value, key=repr))
    if kind in _BRACKETS:
        opening, closing = _BRACKETS[kind]
        items = [*map(writer.expression, sorted(value, key=repr) if kind is set else value)]
        return enclosed(opening, items, "," * (kind is tuple and len(items) == 1) + closing)
    if kind is SimpleNamespace:
        return writer.call(kind, **vars(value))
    if kind is partial:
        return writer.call(kind, value.func, *value.args, **value.keywords)
    if kind is _lru_cache_wrapper:
        return f"{writer.call(lru_cache, **value.cache_parameters())}({writer.expression(value.__wrapped__)})"
    raise RefusedError(refusal_of(value) or f"an instance of {kind.__name__}, {_NO_CLASSES}")


def _class(writer: Writer, kind: Any) -> str:
    if any(
        isinstance(held, FunctionType | property) and _is_written_out(held) for held in vars(kind).values()
    ):
        raise RefusedError(f"the class {kind.__name__}, which has methods, {_NO_CLASSES}")
    if isinstance(kind, EnumType) and len(kind.__bases__) == 1:
        members = {name: member.value for name, member in kind.__members__.items()}  # type: ignore[var-annotated]
        return writer.call(kind.__bases__[0], kind.__name__, members)
    if kind.__bases__ == (tuple,) and hasattr(kind, "_fields"):
        options = {"defaults": [*kind._field_defaults.values()]} if kind._field_defaults else {}
        return writer.call(namedtuple, kind.__name__, [*kind._fields], **options)
    raise RefusedError(refusal_of(kind) or f"the class {kind.__name__}, {_NO_CLASSES}")


def _numba_type(writer: Writer, kind: Any) -> str:
    if isinstance(kind, Vec):
        return writer.call(Vec, kind.element, kind.lanes)
    module = f"{writer.expression(numba)}.types"
    if isinstance(kind, Signature):
        return writer.call(writer.expression(kind.return_type), *kind.args)
    if getattr(types, name := "boolean" if kind.name == "bool" else kind.name, None) is kind:
        return f"{module}.{name}"
    if type(kind) is types.Array:
        options = {} if kind.mutable else {"readonly": True}
        return writer.call(f"{module}.Array", kind.dtype, kind.ndim, kind.layout, **options)
    if type(kind) in (containers.Tuple, containers.UniTuple):
        return writer.call(f"{module}.Tuple", [*kind])
    if type(kind) is CPointer:
        return writer.call(f"{module}.CPointer", kind.dtype)
    raise RefusedError(f"the Numba type {kind}, which cannot be written")


def _is_written_out(method: FunctionType | property) -> bool:
    return isinstance(method, property) or (is_users(method) and method.__code__.co_filename != "<string>")
