"""Copies of a user's functions, with their helpers and constants as they are now.

Numba freezes a global when it first compiles a function, and may compile it again much later for other
types. A copy has globals of its own, so it is one version of the code for as long as it lives.
"""

import ctypes
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import _lru_cache_wrapper, lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from numba import guvectorize, njit, vectorize
from numba.core.ccallback import CFunc
from numba.core.errors import NumbaError
from numba.extending import intrinsic, is_jitted, overload, register_jitable, typeof_impl

from bankml.conformance.definitions import Definition, Overload, definition_of, overloads_of
from bankml.conformance.origins import KERNELS, is_followed, is_shipped, is_users, package_of
from bankml.conformance.references import Names, cell_values, class_values, global_values
from bankml.conformance.refusals import RefusedError, refusal_of, refuse_edited, refuse_imports, using
from bankml.errors import BankmlError, errors_as
from bankml_kernels.runtime.jit import _OPTIONS as SHIPPED_OPTIONS

_serials = itertools.count()


@dataclass
class Copier:
    """Plain functions are compiled as shipped kernels are, unless `allocates`. Others keep their options.

    `checked` adds bounds checks, and `shipped_too` copies bankml's helpers so that they get them as well.
    With `shares_data`, lists, arrays and objects are not copied, so that plain Python can record into them.
    Use it under Numba's compiler lock.
    """

    allocates: bool = False
    checked: bool = False
    shipped_too: bool = False
    shares_data: bool = False
    _copies: dict[Any, tuple[Any, Any]] = field(default_factory=dict)  # by id and role: original and copy
    _names: Names = field(default_factory=Names)
    _declared: list[tuple[Any, Definition]] = field(default_factory=list)  # whose signatures are to compile

    def compiled(self, function: Any) -> Any:
        """As a function that a Program can run. That fixes its types, so its own signatures are left out."""
        if is_shipped(function) and is_jitted(function) and not self.shipped_too:
            return function
        if is_jitted(function) and (definition := definition_of(function)):
            return self._finished(self._decorated(function, definition._replace(signatures=()), "entry"))
        own = next((each.jit_options for each in overloads_of(function) or () if not each.chooser), {})
        options = self._options(own) | {"nogil": True, "no_cfunc_wrapper": True}
        for name in "forceinline", "nopython", "no_cpython_wrapper":
            options.pop(name, None)
        return self._finished(self._function(function, njit(**options), function, "entry"))

    def copy(self, value: Any) -> Any:
        with using(f"{value!r:.60}", "the kernel"):
            return self._finished(self._copy(value, None))

    def _finished(self, twin: Any) -> Any:
        """These steps need every function to have been met, and to have its globals."""
        for module, name, referrer in self._names.new_attributes():
            held = self._used_by(referrer, f"{module.__name__}.{name}", vars(module)[name])
            vars(self._copy(module, referrer))[name] = held
        refuse_edited(self._names.extensions())
        while self._declared:
            _compile_signatures(*self._declared.pop(0))
        return twin

    def _used_by(self, referrer: FunctionType, name: str, value: Any) -> Any:
        with using(name, referrer.__name__):
            return self._copy(value, referrer)

    def _copy(self, value: Any, referrer: FunctionType | None) -> Any:
        if isinstance(value, FunctionType | ModuleType) and referrer and not is_followed(value, referrer):
            return value
        if is_shipped(value) and not self.shipped_too:
            return value
        if (id(value), None) in self._copies:
            return self._copies[id(value), None][1]
        if isinstance(value, FunctionType):
            return self._helper(value)
        if definition := definition_of(value):
            return self._decorated(value, definition)
        if isinstance(value, ModuleType):
            return self._module(value, referrer) if referrer else value
        if not (referrer and package_of(referrer) == KERNELS) and (refusal := refusal_of(value)):
            raise RefusedError(refusal)
        return self._data(value, partial(self._copy, referrer=referrer))

    def _data(self, value: Any, copy: Callable[[Any], Any]) -> Any:
        """Anything else that could change. What may lead back to itself is kept before it is filled."""
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(copy, value))
        if self.shares_data:
            return value
        if isinstance(value, np.ndarray | np.void):
            return self._keep(value, value.copy("K"))
        if type(value) is list:
            self._keep(value, twin := list[Any]()).extend(map(copy, value))
            return twin
        if type(value) is dict:
            self._keep(value, table := dict[Any, Any]()).update({k: copy(v) for k, v in value.items()})
            return table
        if type(value) in (set, bytearray):
            return self._keep(value, value.copy())
        if isinstance(value, type):
            return self._class(value, copy) if _is_plain_class(value) else value
        if type(value) is SimpleNamespace or _is_plain_class(type(value)):
            kind = copy(type(value))
            instance = self._keep(value, kind.__new__(kind))
            vars(instance).update({name: copy(member) for name, member in vars(value).items()})
            return instance
        return _callable(value, copy)

    def _class(self, kind: type, copy: Callable[[Any], Any]) -> Any:
        twin = self._keep(kind, type(kind.__name__, copy(kind.__bases__), {"__module__": kind.__module__}))
        members = {**vars(kind), **{name: copy(value) for name, value in class_values(kind).items()}}
        for name in members.keys() - {"__dict__", "__weakref__"}:
            setattr(twin, name, members[name])
        return twin

    def _module(self, module: ModuleType, referrer: FunctionType) -> Any:
        self._names.add_module(module, referrer)
        twin = self._keep(module, ModuleType(module.__name__))
        vars(twin).update(vars(module))
        return twin

    def _keep(self, original: Any, twin: Any, role: str | None = None) -> Any:
        return self._copies.setdefault((id(original), role), (original, twin))[1]

    def _options(self, own: dict[str, Any]) -> dict[str, Any]:
        options = dict(own or SHIPPED_OPTIONS | {"_nrt": self.allocates, "forceinline": True})
        if self.checked:
            options["boundscheck"] = True
            # Unrolled and inlined checks take long to compile, and find nothing more.
            options.pop("pipeline_class", None)
        return options

    def _decorated(self, value: Any, definition: Definition, role: str | None = None) -> Any:
        if definition.options.get("parallel"):
            raise BankmlError(
                f"{value.__name__} is compiled with parallel=True. Leave that out: bankml divides the "
                "rows among its own threads, and Numba's may abort the process when two of them enter"
            )
        options = (
            definition.options if definition.decorator == "intrinsic" else self._options(definition.options)
        )
        twin = self._function(definition.function, partial(_decorate, definition, options), value, role)
        if definition.signatures:
            self._declared.append((twin, definition))
        return twin

    def _helper(self, function: FunctionType) -> Any:
        """The result is still a Python function too, for a `pack` to call."""
        overloads = overloads_of(function)
        if overloads is None or (package_of(function) == KERNELS and any(each.chooser for each in overloads)):
            return function
        twin = self._function(function, lambda twin: twin, function)
        for chooser, own, options in overloads or [Overload(None, {}, {})]:
            if chooser:
                overload(twin, self._options(own), **options)(self._copy(chooser, None))
            else:
                register_jitable(**self._options(own), **options)(twin)
        return twin

    def _function(
        self, function: FunctionType, decorate: Callable[..., Any], original: Any, role: str | None = None
    ) -> Any:
        if (id(original), role) in self._copies:
            return self._copies[id(original), role][1]
        if is_users(function):
            refuse_imports(function)
        self._names.add_function(function)
        cells = tuple(CellType() for _ in function.__closure__ or ())
        scope = {"__name__": function.__globals__.get("__name__", ""), "__builtins__": __builtins__}
        twin = FunctionType(_distinct(function.__code__), scope, function.__name__, closure=cells)
        twin.__annotations__ = function.__annotations__  # `overload` compares them
        defaults = function.__defaults__, function.__kwdefaults__
        twin.__defaults__, twin.__kwdefaults__ = self._used_by(function, "a default", defaults)
        # Kept before its references are followed, as they may lead back to it.
        decorated = self._keep(original, decorate(twin), role)
        scope |= {name: self._used_by(function, name, held) for name, held in global_values(function).items()}
        for cell, (name, held) in zip(cells, cell_values(function).items(), strict=True):
            cell.cell_contents = self._used_by(function, name, held)
        return decorated


def _decorate(definition: Definition, options: dict[str, Any], function: FunctionType) -> Any:
    """Compiles nothing, as the function has no globals yet."""
    options = dict(options)
    match definition.decorator:
        case "njit":
            return njit(**options | {"nogil": True})(function)
        case "vectorize":
            return vectorize(**options)(function)
        case "guvectorize":
            return guvectorize(options.pop("signature"), **options)(function)
        case "intrinsic":
            return intrinsic(**options)(function)
    (signature,) = definition.signatures
    compiler = {name: options.pop(name) for name in ("locals", "pipeline_class") if name in options}
    return CFunc(function, (signature.args, signature.return_type), options=options, **compiler)


def _compile_signatures(twin: Any, definition: Definition) -> None:
    with errors_as(f"{definition.function.__name__} does not compile", NumbaError):
        if isinstance(twin, CFunc):
            twin.compile()
            return
        for signature in definition.signatures:
            (twin.compile if is_jitted(twin) else twin.add)(signature)
    twin.disable_compile()
    if not is_jitted(twin):
        twin.build_ufunc()


def _callable(value: Any, copy: Callable[[Any], Any]) -> Any:
    if isinstance(value, partial):
        return partial(*copy((value.func, *value.args)), **copy(value.keywords))
    if isinstance(value, MethodType) and is_users(value.__func__):
        return MethodType(copy(value.__func__), copy(value.__self__))
    if isinstance(value, staticmethod | classmethod):
        return type(value)(copy(value.__func__))
    if type(value) is property:
        return property(*copy((value.fget, value.fset, value.fdel)))
    if isinstance(value, _lru_cache_wrapper) and is_users(value.__wrapped__):
        return lru_cache(**value.cache_parameters())(copy(value.__wrapped__))
    if isinstance(value, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        twin: Any = ctypes.cast(value, type(value))
        twin.argtypes, twin.restype = value.argtypes, value.restype
        return twin
    return value


def _is_plain_class(kind: type) -> bool:
    """Whether it is the user's throughout, and not one that Numba knows by its identity."""
    bases = kind.__mro__[:-1]
    return (
        type(kind) is type
        and bool(bases)
        and all(is_users(base) and not {"__slots__", "__new__"} & vars(base).keys() for base in bases)
        and not any(base in typeof_impl.registry or overloads_of(base) != [] for base in bases)
    )


def _distinct(code: CodeType) -> CodeType:
    """Numba's `compile_internal` keeps what it compiled for any equal code, whatever its globals."""
    constants = [_distinct(each) if isinstance(each, CodeType) else each for each in code.co_consts]
    return code.replace(co_consts=(*constants, next(_serials)))
