"""Loads one build of llama.cpp, and says which files its code really came from."""

import ctypes
import hashlib
import importlib.util
import os
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from bankml.errors import BankmlError

PINNED_VERSION = "0.3.38"
INSTALL_COMMAND = f'pip install "llama-cpp-python=={PINNED_VERSION}"'
FOLDER_VARIABLE = "LLAMA_CPP_LIB_PATH"  # llama-cpp-python reads it too
# Each library comes after those that it needs, with a function that only it defines.
_LIBRARIES = {
    "ggml-base": "ggml_init",
    "ggml-cpu": "ggml_graph_compute",
    "ggml": "ggml_backend_reg_count",
    "llama": "llama_decode",
}


@dataclass(frozen=True)
class Build:
    library: ctypes.CDLL  # libllama. A lookup in it also finds the functions of the ggml that it runs on.
    asked: str | None  # the variable, when this was loaded
    custom: bool
    files: dict[str, Path]  # by library
    sha256: dict[str, str]

    def require_current(self) -> None:
        """A process cannot load a library again, so after a rebuild it would go on running the old one."""
        mapped = Path("/proc/self/maps").read_bytes()
        for name, path in self.files.items():
            if os.fsencode(f"{path} (deleted)") in mapped or sha256_of(path) != self.sha256[name]:
                raise BankmlError(
                    f"{path} has changed since it was loaded; restart Python to run the new one"
                )


class _AddressInfo(ctypes.Structure):
    """Dl_info."""

    _fields_ = (("file", ctypes.c_char_p), ("base", ctypes.c_size_t), ("others", ctypes.c_void_p * 2))


def build() -> Build:
    """From the folder that LLAMA_CPP_LIB_PATH names, or else from llama-cpp-python's own."""
    spec = importlib.util.find_spec("llama_cpp")
    if spec is None or spec.origin is None:
        raise BankmlError(f"ggml is not installed; add it with: {INSTALL_COMMAND}")
    loaded = _load(Path(spec.origin).parent / "lib")
    if loaded.asked != os.environ.get(FOLDER_VARIABLE):
        raise BankmlError(
            f"{FOLDER_VARIABLE} has changed since llama.cpp was loaded; restart Python to use it"
        )
    return loaded


@cache
def _load(installed: Path) -> Build:
    asked = os.environ.get(FOLDER_VARIABLE)
    folder = (installed if asked is None else Path(asked)).resolve()
    wanted = {name: folder / f"lib{name}.so" for name in _LIBRARIES}
    try:
        # The loader reuses what it has already loaded, so no search path can bring in another ggml.
        *_, library = [ctypes.CDLL(str(path)) for path in wanted.values()]
        files = {name: file_of(_bound(library, function)) for name, function in _LIBRARIES.items()}
    except (OSError, AttributeError) as error:
        remedy = (
            f"reinstall with: {INSTALL_COMMAND}"
            if asked is None
            else f"{FOLDER_VARIABLE} must name a folder with {', '.join(p.name for p in wanted.values())}, "
            "from one build with BUILD_SHARED_LIBS and without GGML_BACKEND_DL"
        )
        raise BankmlError(f"cannot load llama.cpp ({error}); {remedy}") from error
    if imported := sys.modules.get("llama_cpp"):
        files["llama"] = file_of(imported.llama_decode)
    sha256 = {name: sha256_of(path) for name, path in files.items()}
    for name, path in wanted.items():
        if sha256[name] != sha256_of(path):
            raise BankmlError(
                f"{files[name]} is already in this process, and would run in place of {path}; "
                f"restart Python, and set {FOLDER_VARIABLE} before anything loads llama.cpp or ggml"
            )
    return Build(library, asked, folder != installed.resolve(), files, sha256)


def _bound(library: ctypes.CDLL, function: str) -> Any:
    """What libllama's own calls reach: a preloaded or global library comes before those that it needs."""
    return getattr(ctypes.CDLL(None), function, None) or getattr(library, function)


def library_at(address: Any) -> tuple[str, int] | None:
    """The shared library that holds this code, and where it is loaded. None for code made in this process."""
    info = _AddressInfo()
    found = ctypes.CDLL(None).dladdr(ctypes.cast(address, ctypes.c_void_p), ctypes.byref(info))
    return (os.fsdecode(info.file), info.base) if found else None


def file_of(function: Any) -> Path:
    library = library_at(function)
    assert library
    return Path(library[0]).resolve()


def sha256_of(path: Path) -> str:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError as error:
        raise BankmlError(
            f"cannot read {path}, which is loaded ({error.strerror}); restart Python"
        ) from error
