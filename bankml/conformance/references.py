"""Everything that a user's function refers to, and a digest that changes when any of it does."""

import dataclasses
import dis
import hashlib
import sysconfig
from collections.abc import Iterator
from functools import lru_cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba.core.extending import _Intrinsic as Intrinsic
from numba.extending import is_jitted

from bankml_kernels.simd import unrolled

_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def is_shipped(function: Any) -> bool:
    """Whether it is one of bankml's compiled functions, with nothing of a user's in its closure."""
    return hasattr(getattr(function, "py_func", function), "content_digest")


def is_followed(value: Any, referrer: FunctionType) -> bool:
    """Whether a function or module is kernel code, and not part of a library that the kernel uses."""
    package = _package_of(value)
    if value is unrolled or package == "bankml":
        return False
    file = value.__code__.co_filename if isinstance(value, FunctionType) else vars(value).get("__file__")
    installed = file is None or file.startswith((*_LIBRARY_FOLDERS, "<frozen"))
    return not installed or package in ("bankml_kernels", _package_of(referrer))


def global_values(function: FunctionType) -> dict[str, Any]:
    names = _names(function.__code__, "LOAD_GLOBAL")
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def attribute_values(module: ModuleType, referrer: FunctionType) -> dict[str, Any]:
    """Those of a module's attributes that `referrer` may be using."""
    names = _names(referrer.__code__, "LOAD_ATTR", "LOAD_METHOD")
    return {name: vars(module)[name] for name in names if name in vars(module)}


def digest(value: Any) -> str:
    """Of the code and constants that `value` reaches. Comments and line numbers do not count."""
    return hashlib.sha256(repr(list(_parts(value, None, {}))).encode()).hexdigest()


def _package_of(value: FunctionType | ModuleType) -> str:
    return str(value.__name__ if isinstance(value, ModuleType) else value.__module__).partition(".")[0]


@lru_cache(maxsize=1024)
def _names(code: CodeType, *operations: str) -> tuple[str, ...]:
    own = [step.argval for step in dis.get_instructions(code) if step.opname in operations]
    nested = [name for c in code.co_consts if isinstance(c, CodeType) for name in _names(c, *operations)]
    return tuple(dict.fromkeys(own + nested))


def _parts(value: Any, referrer: FunctionType | None, seen: dict[Any, int]) -> Iterator[Any]:
    def each(*values: Any, within: FunctionType | None = referrer) -> Iterator[Any]:
        yield len(values)
        for member in values:
            yield from _parts(member, within, seen)

    followed = isinstance(value, FunctionType | ModuleType) and (not referrer or is_followed(value, referrer))
    key = id(value), isinstance(value, ModuleType) and referrer
    if (followed or is_jitted(value)) and is_shipped(value):
        yield getattr(value, "py_func", value).content_digest
    elif followed and key in seen:
        yield seen[key]
    elif followed and isinstance(value, FunctionType):
        seen[key] = len(seen)
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        # bankml's own modules are not edited in a notebook, but they may close over what is.
        named = {} if _package_of(value) == "bankml_kernels" else global_values(value)
        yield from each(value.__code__, value.__defaults__, value.__kwdefaults__, cells, named, within=value)
    elif followed and referrer:
        seen[key] = len(seen)
        yield from each(attribute_values(value, referrer))
    elif is_jitted(value):
        yield from each(value.targetoptions, value.locals, value.py_func, within=None)
    elif isinstance(value, Intrinsic) and _package_of(value._defn) != "bankml_kernels":
        yield from each(value._defn, within=None)
    elif isinstance(value, CodeType):
        yield from each(value.co_code, value.co_names, value.co_consts)
    elif isinstance(value, partial):
        yield from each(value.func, value.args, value.keywords)
    elif isinstance(value, np.ndarray):
        yield value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    elif isinstance(value, tuple | list):
        yield from each(getattr(value, "_fields", None), *value)
    elif isinstance(value, dict):
        yield from each(*value.items())
    elif isinstance(value, set | frozenset):
        yield sorted(map(repr, value))
    elif isinstance(value, type):
        yield repr(value), getattr(value, "_fields", None)
    elif dataclasses.is_dataclass(value):
        yield from each(*(getattr(value, field.name) for field in dataclasses.fields(value)))
    elif isinstance(value, FunctionType | ModuleType):
        yield _package_of(value), value.__name__
    else:
        yield repr(value)
