"""The two decorators that shipped kernels are compiled with.

Numba's own cache watches a function's file alone, and misses on closures. Here a function's name carries a
digest of its module, of the modules that it imports, and of its closure, and its code is cached under that.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any, TypeVar

import numpy as np
from numba import njit, types
from numba.extending import register_jitable

from bankml_kernels.runtime.disk_cache import DiskCache
from bankml_kernels.runtime.sources import PACKAGE, module_digest
from bankml_kernels.simd.loops import LoopsAsWritten

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing, so they need no reference counts; and division must not add a branch.
# Nothing calls them as C functions, and that wrapper would have each body compiled twice.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True, "pipeline_class": LoopsAsWritten}
# By digest. Kernels are made by closures that make many of the same helpers, and one of each is compiled.
_helpers: dict[str, Any] = {}


def jit(function: Function) -> Function:
    """Compiles on first use. The result can be called from Python, or be a step of a Program."""
    digest = _name_by_content(function)
    compiled = njit(nogil=True, **_OPTIONS)(function)
    if digest:
        compiled._cache = DiskCache(digest)
    return compiled


def inline(function: Function) -> Function:
    """A helper that is compiled into its callers, so it may take and return vectors."""
    if (digest := _name_by_content(function)) and _helpers.setdefault(digest, function) is not function:
        return _helpers[digest]
    return register_jitable(forceinline=True, **_OPTIONS)(function)


def _name_by_content(function: Any) -> str | None:
    """None for code from elsewhere, whose helpers we cannot watch, and which is therefore never cached."""
    if not str(function.__module__).startswith(f"{PACKAGE}."):
        return None
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    if (captured := _identities([*cells, function.__defaults__])) is None:
        return None
    place = function.__module__, function.__qualname__, function.__code__.co_firstlineno
    content = module_digest(function.__module__), place, captured
    function.content_digest = hashlib.sha256(repr(content).encode()).hexdigest()[:16]
    function.__qualname__ += f"_{function.content_digest}"
    return str(function.content_digest)


def _identities(values: Iterable[Any]) -> str | None:
    parts = [*map(_identity, values)]
    return None if None in parts else repr(parts)


def _identity(value: Any) -> str | None:
    """Text that differs wherever the compiled code could. None for a value that has no such text."""
    if isinstance(function := getattr(value, "py_func", value), FunctionType):
        return getattr(function, "content_digest", None)
    if isinstance(value, np.ndarray | np.generic):
        return repr((value.dtype, value.shape, value.strides, value.tobytes()))
    if isinstance(value, tuple):
        return _identities([repr(getattr(value, "_fields", None)), *value])
    if isinstance(value, frozenset):
        return _identities(sorted(value, key=repr))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _identities(vars(value).items())
    if isinstance(value, types.Type):
        return f"{type(value).__name__} {value.name}"
    return repr(value) if isinstance(value, int | float | str | None) else None
