"""The two decorators that shipped kernels are compiled with, and their on-disk cache.

Numba's own cache watches a function's file alone, and misses on closures. Here a function's name carries a
digest of every kernel source and of its closure, so an edit anywhere compiles afresh and nothing else does.
"""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar

from numba import njit
from numba.core.caching import FunctionCache
from numba.extending import register_jitable

from bankml_kernels.cpu import target_features
from bankml_kernels.simd.loops import LoopsAsWritten

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing, so they need no reference counts; and division must not add a branch.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "pipeline_class": LoopsAsWritten}


@cache
def source_sha256() -> str:
    """Of every source file in this package."""
    root = Path(__file__).parent
    digest = hashlib.sha256()
    for path in sorted(root.rglob("*.py")):
        digest.update(path.relative_to(root).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()


def jit(function: Function) -> Function:
    """Compiles on first use. The result can be called from Python, or be a step of a Program."""
    shipped = _name_by_content(function)
    compiled = njit(nogil=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
    if shipped:
        compiled._cache = _NamedCache(function)
    return compiled


def inline(function: Function) -> Function:
    """A helper that is compiled into its callers, so it may take and return vectors."""
    _name_by_content(function)
    return register_jitable(forceinline=True, **_OPTIONS)(function)


def _name_by_content(function: Any) -> bool:
    """False for code from elsewhere, whose helpers we cannot watch, and which is therefore never cached."""
    parts = [_identity(cell.cell_contents) for cell in function.__closure__ or ()]
    if not str(function.__module__).startswith(f"{__package__}.") or None in parts:
        return False
    content = source_sha256(), function.__module__, function.__qualname__, parts
    function.content_digest = hashlib.sha256(repr(content).encode()).hexdigest()[:16]
    function.__qualname__ += f"_{function.content_digest}"
    return True


def _identity(value: Any) -> str | None:
    function = getattr(value, "py_func", value)
    if isinstance(function, FunctionType):
        return getattr(function, "content_digest", None)
    return repr(value.tolist() if hasattr(value, "tolist") else value)


class _NamedCache(FunctionCache):
    def _index_key(self, sig: Any, codegen: Any) -> tuple[Any, ...]:
        return sig, codegen.magic_tuple(), tuple(sorted(target_features()))
