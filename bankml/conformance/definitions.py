"""What Numba's decorators were given, read back from the objects and registrations that they made."""

import operator
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import lru_cache
from types import FunctionType
from typing import Any, NamedTuple

from numba.core.ccallback import CFunc
from numba.core.extending import _Intrinsic as Intrinsic
from numba.core.imputils import builtin_registry as lowerings
from numba.core.typing.templates import builtin_registry as typings
from numba.extending import is_jitted
from numba.np.ufunc.dufunc import DUFunc
from numba.np.ufunc.gufunc import GUFunc

from bankml.conformance.origins import is_users, package_of


class Definition(NamedTuple):
    """`signatures` are the only ones that it may be called with. Without any, it is compiled as needed."""

    decorator: str
    function: Any
    options: dict[str, Any]
    signatures: tuple[Any, ...] = ()


class Overload(NamedTuple):
    """`chooser` returns the code for some types. Under `register_jitable` there is none."""

    chooser: FunctionType | None
    jit_options: dict[str, Any]
    options: dict[str, Any]


class Extension(NamedTuple):
    """The user's code for a method, an attribute, an operator or a library's function.

    Numba keeps these for the whole process, so a kernel cannot have a copy of its own.
    """

    name: str
    target: Any
    function: Any


def definition_of(value: Any) -> Definition | None:
    if is_jitted(value):
        options = value.targetoptions | _compiler_options(value._compiler)
        options.pop("nopython", None)
        signatures = () if value._can_compile else tuple(value.nopython_signatures)
        return Definition("njit", value.py_func, options, signatures)
    if issubclass(type(value), CFunc):
        options = value._compiler.targetoptions | _compiler_options(value._compiler)
        return Definition("cfunc", value._pyfunc, options, (value._sig,))
    if isinstance(value, DUFunc):
        identity = "reorderable" if value.identity is None and value.reorderable else value.identity
        signatures = tuple(value._dispatcher.overloads) if value._frozen else ()
        options = value.targetoptions | {"identity": identity}
        return Definition("vectorize", value._dispatcher.py_func, options, signatures)
    if isinstance(value, GUFunc):
        builder = value.gufunc_builder
        options = builder.targetoptions | {
            "signature": builder.signature,
            "identity": value._identity,
            "is_dynamic": value._is_dynamic,
            "writable_args": builder.writable_args,
        }
        return Definition("guvectorize", builder.py_func, options, tuple(builder._sigs) * value._frozen)
    if isinstance(value, Intrinsic) and is_users(value._defn):
        options = value._ctor_kwargs | {"prefer_literal": value._prefer_literal}
        return Definition("intrinsic", value._defn, options)
    return None


def overloads_of(function: FunctionType | type) -> list[Overload] | None:
    """In the order that they are tried. None if it is typed by hand, as with `type_callable`."""
    templates = _templates(len(typings.globals)).get(id(function), [])
    if not all(hasattr(template, "_overload_func") for template in templates):
        return None
    choosers = [template._overload_func for template in templates]
    # Numba would go on with the first, though its cell has been edited and run again.
    order = sorted(
        range(len(choosers)), key=lambda at: sum(redefines(c, choosers[at]) for c in choosers[at:])
    )
    return [_overload(templates[at]) for at in order]


def extensions_named(names: Collection[str]) -> list[Extension]:
    """Any code may be using an operator, so those always count."""
    lengths = map(len, (typings.globals, typings.attributes, lowerings.functions, lowerings.getattrs))
    return [
        extension
        for extension in _extensions(*lengths)
        if extension.name in names or extension.target is vars(operator).get(extension.name)
    ]


def redefines(later: FunctionType, earlier: FunctionType) -> bool:
    """Whether it is the same definition, run again. A factory's functions differ, as may two named `_`."""
    new, old = later.__code__, earlier.__code__
    if new is old or (later.__module__, new.co_qualname) != (earlier.__module__, old.co_qualname):
        return False
    return new.co_name != "_" or new.co_filename != old.co_filename


def _compiler_options(compiler: Any) -> dict[str, Any]:
    return {"locals": dict(compiler.locals), "pipeline_class": compiler.pipeline_class}


def _overload(template: Any) -> Overload:
    chooser, options = template._overload_func, {"inline": template._inline._inline}
    if chooser.__qualname__.startswith("register_jitable"):
        return Overload(None, template._jit_options, options)
    options |= {"strict": template._strict, "prefer_literal": template.prefer_literal}
    return Overload(chooser, template._jit_options, options | template.metadata)


# Numba's registries only grow, so their lengths tell when these two must be made again.
@lru_cache(maxsize=1)
def _templates(length: int) -> dict[int, list[Any]]:
    templates: dict[int, list[Any]] = defaultdict(list)
    for value, kind in typings.globals[:length]:
        templates[id(value)] += getattr(kind, "templates", [kind])
    return templates


@lru_cache(maxsize=1)
def _extensions(*_: int) -> list[Extension]:
    return [
        Extension(str(name), target, function)
        for name, target, function in _registrations()
        # An intrinsic's code is its own target, and what Numba generates has no package.
        if function is not target and is_users(function) and package_of(function)
    ]


def _registrations() -> Iterator[tuple[Any, Any, Any]]:
    for target, kind in typings.globals:
        if not (isinstance(target, FunctionType) and is_users(target) and overloads_of(target)):
            for template in getattr(kind, "templates", ()):
                yield getattr(target, "__name__", ""), target, getattr(template, "_overload_func", None)
    for template in typings.attributes:
        yield getattr(template, "_attr", ""), template.key, getattr(template, "_overload_func", None)
    for function, target, _ in lowerings.functions:
        yield getattr(target, "__name__", str(target).rpartition(".")[2]), target, function
    for function, name, signature in lowerings.getattrs:
        yield name, signature, function
