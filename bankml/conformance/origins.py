"""Whose code a function, class, module or function pointer is: the user's, bankml's or a library's."""

import ctypes
import sys
import sysconfig
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from numba.core import types
from numba.core.typing import cffi_utils
from numba.extending import is_jitted

from bankml_kernels.simd import unrolled

KERNELS = "bankml_kernels"
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# Numba knows some of these modules by their identity, so a copy would not do.
_TOOLS = "bankml", "llvmlite", "numba", "numpy"


def package_of(value: FunctionType | ModuleType | type) -> str:
    if isinstance(value, FunctionType):
        name = value.__globals__.get("__name__", "")  # `functools.wraps` overwrites its `__module__`
    else:
        name = value.__name__ if isinstance(value, ModuleType) else value.__module__
    return str(name).partition(".")[0]


def is_shipped(value: Any) -> bool:
    """Whether it is one of bankml's compiled functions, with nothing of a user's in its closure."""
    plain = value.py_func if is_jitted(value) else value
    return type(plain) is FunctionType and hasattr(plain, "content_digest") and package_of(plain) == KERNELS


def is_users(value: Any) -> bool:
    """Whether it is a function, class or module of the user's own."""
    if not isinstance(value, FunctionType | ModuleType | type):
        return False
    return package_of(value) not in (*_TOOLS, KERNELS) and not is_installed(value)


def is_followed(value: FunctionType | ModuleType, referrer: FunctionType) -> bool:
    """Whether a function or module is kernel code, and not part of a library that the kernel uses."""
    package = package_of(value)
    if isinstance(value, ModuleType):
        return package not in _TOOLS and not (package in sys.stdlib_module_names and is_installed(value))
    if value is unrolled or package == "bankml":
        return False
    return not is_installed(value) or package in (KERNELS, package_of(referrer))


def is_installed(value: FunctionType | ModuleType | type) -> bool:
    if isinstance(value, FunctionType):
        return is_library_file(value.__code__.co_filename)
    module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
    if module is None or module.__name__ == "__main__":
        return False
    return module.__name__ in sys.builtin_module_names or is_library_file(vars(module).get("__file__") or "")


def is_library_file(name: str) -> bool:
    return name.startswith((*_LIBRARY_FOLDERS, "<frozen", "frozen", "built-in"))


def address_of(value: Any) -> int | None:
    """Of the machine code behind a function pointer. None for anything else."""
    if isinstance(value, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        return ctypes.cast(value, ctypes.c_void_p).value or 0
    if isinstance(value, types.WrapperAddressProtocol):
        return int(value.__wrapper_address__())
    if type(value).__module__ == "_cffi_backend" and cffi_utils.is_cffi_func(value):
        return int(cffi_utils.get_pointer(value))
    return None


def stamp_of(library: str) -> tuple[int, int] | None:
    """Changes when the library is built again. A library outlives its file, which may be gone."""
    try:
        status = Path(library).stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
