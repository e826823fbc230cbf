"""Everything that a user's function refers to, and a digest that changes when any of it does."""

import dataclasses
import dis
import hashlib
from collections.abc import Iterator, Mapping, MutableSequence
from enum import Enum, EnumType
from functools import cached_property, lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from numba.core import types
from numba.core.typing import Signature

from bankml.conformance.bytecode import code_digest
from bankml.conformance.definitions import Extension, definition_of, extensions_named, overloads_of
from bankml.conformance.origins import (
    KERNELS,
    address_of,
    is_followed,
    is_shipped,
    is_users,
    package_of,
    stamp_of,
)
from bankml.reference.loading import library_at

_METHODS = FunctionType | staticmethod | classmethod | property | cached_property


def digest(value: Any, extensions: bool = True) -> str:
    """Of the code and constants that `value` reaches. Comments and line numbers do not count."""
    reach = Reach(value)
    for extension in reach.names.extensions() if extensions else ():
        reach.follow(extension.function)
    return hashlib.sha256(repr(reach.parts).encode()).hexdigest()


def global_values(function: FunctionType) -> dict[str, Any]:
    names = names_in(function.__code__, "LOAD_GLOBAL")
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def cell_values(function: FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def class_values(kind: type) -> dict[str, Any]:
    """Its methods and constants, without Python's bookkeeping."""
    return {
        name: value
        for name, value in vars(kind).items()
        if isinstance(value, _METHODS) or not (name[0] == name[-1] == "_" or name == "_abc_impl")
    }


@lru_cache(maxsize=1024)
def names_in(code: CodeType, *operations: str) -> tuple[str, ...]:
    steps = dis.get_instructions(code)
    own = [step.argval for step in steps if step.opname in operations and isinstance(step.argval, str)]
    nested = [name for c in code.co_consts if isinstance(c, CodeType) for name in names_in(c, *operations)]
    return tuple(dict.fromkeys(own + nested))


class Names:
    """Those that the functions met so far use. A module may be passed to a helper, so all count for each."""

    def __init__(self) -> None:
        self._attributes = dict.fromkeys(["__getattr__"])
        self._called: set[str] = set()
        self._modules: dict[ModuleType, FunctionType] = {}
        self._given: set[tuple[ModuleType, str]] = set()

    def add_function(self, function: FunctionType) -> None:
        code = function.__code__
        # A constant may be for `getattr`.
        self._attributes |= dict.fromkeys(names_in(code, "LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST"))
        self._called.update([function.__name__, *names_in(code, "LOAD_GLOBAL")])
        values = *global_values(function).values(), *cell_values(function).values()
        self._called.update(str(getattr(value, "__name__", "")) for value in values if callable(value))

    def add_module(self, module: ModuleType, referrer: FunctionType) -> None:
        self._modules.setdefault(module, referrer)

    def new_attributes(self) -> Iterator[tuple[ModuleType, str, FunctionType]]:
        """Each that may be in use, once, with its module's referrer. Following one may turn up more."""
        while found := [
            (module, name)
            for module in self._modules
            for name in self._attributes
            if name in vars(module) and (module, name) not in self._given
        ]:
            self._given.update(found)
            yield from ((module, name, self._modules[module]) for module, name in found)

    def extensions(self) -> list[Extension]:
        return extensions_named({*self._attributes, *self._called}) if self._called else []


class Reach:
    """Follows all that a value refers to, and describes it in `parts`."""

    def __init__(self, value: Any) -> None:
        self.parts: list[Any] = []
        self.names = Names()
        self.attributes: dict[ModuleType, list[str]] = {}  # that may be in use
        self.shared: set[int] = set()  # the ids of the functions and containers that are met more than once
        self._seen: dict[int, tuple[int, Any]] = {}  # holds each value, so that its id is not used again
        self.follow(value)

    def follow(self, value: Any) -> None:
        self.parts += self._parts(value, None)
        for module, name, referrer in self.names.new_attributes():
            self.attributes.setdefault(module, []).append(name)
            self.parts.append((self._seen[id(module)][0], name))
            self.parts += self._parts(vars(module)[name], referrer)

    def _parts(self, value: Any, referrer: FunctionType | None) -> Iterator[Any]:
        if isinstance(value, FunctionType | ModuleType) and referrer and not is_followed(value, referrer):
            yield package_of(value), value.__name__
            yield from self._each([vars(value).get("__wrapped__")], referrer)
        elif is_shipped(value):
            yield getattr(value, "py_func", value).content_digest
        elif id(value) in self._seen:
            self.shared.add(id(value))
            yield self._seen[id(value)][0]
        elif (members := _members(value)) is None:
            yield _description(value)
        else:
            if not isinstance(value, tuple):  # equal ones may or may not be the same object
                self._seen[id(value)] = len(self._seen), value
            if isinstance(value, FunctionType):
                self.names.add_function(referrer := value)
            elif isinstance(value, ModuleType) and referrer:
                self.names.add_module(value, referrer)
            elif definition_of(value):
                referrer = None  # what is compiled is followed, even in a library
            yield from self._each(members, referrer)

    def _each(self, values: list[Any], referrer: FunctionType | None) -> Iterator[Any]:
        yield len(values)
        for value in values:
            yield from self._parts(value, referrer)


def _members(value: Any) -> list[Any] | None:
    """What its meaning depends on. None if it holds nothing that could be followed."""
    if isinstance(value, FunctionType):
        # bankml's own modules are not edited in a notebook, but they may close over what is.
        named, overloads = (
            ({}, []) if package_of(value) == KERNELS else (global_values(value), overloads_of(value))
        )
        outer = sorted([*named.items(), *cell_values(value).items()], key=lambda pair: pair[0])
        return [code_digest(value.__code__), value.__defaults__, value.__kwdefaults__, outer, overloads]
    if isinstance(value, ModuleType):
        return []  # its attributes come last, when every name is known
    if definition := definition_of(value):
        return [*definition]
    if isinstance(value, type):
        return _class_members(value)
    if isinstance(value, Enum):
        return [type(value), value.name, value.value]
    if isinstance(value, tuple):
        return [type(value), *value]
    if isinstance(value, Mapping):
        return [*value.items()]
    if isinstance(value, MutableSequence):
        return [type(value), *value]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [type(value), value.__func__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, cached_property):
        return [value.func]
    if isinstance(value, types.Type) or address_of(value) is not None or hasattr(type(value), "__array__"):
        return None
    if is_users(type(value)) or isinstance(value, SimpleNamespace):
        # A subclass of a number or a string keeps its value outside its attributes.
        base = next(kind for kind in type(value).__mro__ if not is_users(kind))
        held = base.__repr__(value) if base not in (object, SimpleNamespace) else None  # type: ignore[call-arg]
        return [type(value), held, object.__getstate__(value)]
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    wrapped = getattr(value, "__dict__", {}).get("__wrapped__")
    return [type(value), wrapped] if is_users(wrapped) else None


def _class_members(kind: type) -> list[Any] | None:
    if isinstance(kind, EnumType):
        methods = {name: value for name, value in vars(kind).items() if isinstance(value, _METHODS)}
        values = {name: member.value for name, member in kind.__members__.items()}  # type: ignore[var-annotated]
        return [kind.__name__, kind.__bases__, values, methods] if values or is_users(kind) else None
    return [kind.__name__, kind.__bases__, class_values(kind)] if is_users(kind) else None


def _description(value: Any) -> Any:
    if isinstance(value, CodeType):
        return code_digest(value)
    if isinstance(value, type):
        return repr(value), getattr(value, "_fields", None)
    if hasattr(type(value), "__array__"):
        array = np.asarray(value)
        held = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
        return type(value), array.dtype, array.shape, np.isfortran(array), hashlib.sha256(held).digest()
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, types.ExternalFunction):
        return value.symbol, repr(value.sig)
    if isinstance(value, Signature):
        return repr(value.args), repr(value.return_type)
    if (address := address_of(value)) is not None:
        library, base = library_at(address) or ("", 0)
        declared = (value.argtypes, value.restype) if hasattr(value, "argtypes") else repr(value)
        return library, stamp_of(library), address - base, declared
    return repr(value)
