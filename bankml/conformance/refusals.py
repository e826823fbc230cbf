"""What a kernel may not refer to, because after an edit the old code would go on running."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from numba.experimental.jitclass.base import JitClassType
from numba.stencils.stencil import StencilFunc

from bankml.conformance.definitions import Extension, redefines
from bankml.conformance.origins import KERNELS, address_of, is_installed, is_library_file, stamp_of
from bankml.conformance.references import digest, names_in
from bankml.errors import BankmlError
from bankml.reference.loading import library_at

# What each library and extension was when a kernel first used it. A process cannot load either again.
_first_met: dict[Any, Any] = {}


class RefusedError(BankmlError):
    """Says what a value is that cannot be copied or saved. Whoever knows the value's name adds that."""


@contextmanager
def using(name: str, user: str | None = None) -> Iterator[None]:
    """Names the value in a refusal. With the name of the function that uses it, the message is complete."""
    try:
        yield
    except RefusedError as error:
        if user is None:
            raise RefusedError(f"{name}: {error}") from None
        raise BankmlError(f"{user} uses {name}: {error}") from None


def refusal_of(value: Any) -> str | None:
    """What it is, and what to do instead. None if it can be followed."""
    lost = "whose edits bankml cannot follow"
    if isinstance(value, JitClassType) or _is_jitclass_instance(value):
        return f"a jitclass, {lost}. Use a namedtuple, and functions of it"
    if isinstance(value, StencilFunc):
        return f"a stencil, {lost}. Write it as a loop"
    if isinstance(value, np.ufunc) and not _is_a_librarys(value):
        return f"a ufunc {lost}. Make it with numba.vectorize or guvectorize, for their default target"
    if (address := address_of(value)) is None:
        return None
    if (library := library_at(address)) is None:
        return f"a pointer to code {lost}. Call the @cfunc or the function itself"
    stamp = stamp_of(library[0])
    if _first_met.setdefault(library, stamp) != stamp and stamp is not None:
        return (
            f"a function of {library[0]}, which has been built again; this process still runs the old one. "
            "Build it under another name, or restart Python"
        )
    return None


def refuse_imports(function: FunctionType) -> None:
    for name in names_in(function.__code__, "IMPORT_NAME"):
        package = name.partition(".")[0]
        spec = find_spec(package) if package not in ("", "__main__", "bankml", KERNELS) else None
        if spec and not is_library_file(spec.origin or ""):
            raise BankmlError(
                f"{function.__name__} imports {name} as it runs, so bankml cannot follow edits to it. "
                "Import it outside the function"
            )


def refuse_edited(extensions: list[Extension]) -> None:
    for at, (name, target, function) in enumerate(extensions):
        later = [
            e.function for e in extensions[at:] if e.target == target and redefines(e.function, function)
        ]
        digests = [digest(version, extensions=False) for version in (function, *later)]
        if set(digests) != {_first_met.setdefault(function, digests[0])}:
            raise BankmlError(
                f"{function.__name__}, which gives Numba its `{name}`, has been edited, but Numba keeps the "
                "old code. Make it a function that the kernel calls, or restart Python"
            )


def _is_jitclass_instance(value: Any) -> bool:
    return hasattr(getattr(type(value), "_numba_type_", None), "jit_methods")


def _is_a_librarys(ufunc: np.ufunc) -> bool:
    return any(
        isinstance(module, ModuleType) and vars(module).get(ufunc.__name__) is ufunc and is_installed(module)
        for module in list(sys.modules.values())
    )
