"""Compiled functions on disk, in bankml's cache folder: a file each, named by all that its code depends on.

Numba's own cache lives beside the source, trusts what it reads, and keeps an index that two processes can
overwrite at once. Here there is no index, a file is whole or absent, and a damaged one is compiled again.
"""

import hashlib
import inspect
import logging
import os
import pickle
import re
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
import platformdirs
from numba import types
from numba.core import config, serialize, sigutils
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult

from bankml_kernels.runtime import sources
from bankml_kernels.runtime.cpu import target_features

MOST_BYTES = 512 << 20  # beyond this, the files that were used longest ago go
_OUR_FILES = re.compile(r"[0-9a-f]{64}\.(kernel|[0-9a-f]{32}\.partial)")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# Numba's settings that change the code it makes.
_SETTINGS = (
    "OPT",
    "BOUNDSCHECK",
    "LOOP_VECTORIZE",
    "SLP_VECTORIZE",
    "ENABLE_AVX",
    "DEBUGINFO_DEFAULT",
    "DEBUG_JIT",
)


def _folder() -> Path:
    if config.CACHE_DIR:
        return Path(config.CACHE_DIR, "bankml-kernels").absolute()
    return Path(os.environ.get("BANKML_CACHE") or platformdirs.user_cache_dir("bankml"), "kernels").absolute()


FOLDER = _folder()


class DiskCache(NullCache):
    """For a dispatcher's `_cache`. `digest` must change whenever the function's meaning does."""

    def __init__(self, digest: str) -> None:
        self._digest = digest

    @property
    def cache_path(self) -> str:
        return str(FOLDER)

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        if not sources.unchanged():
            return None
        path = self._path(signature, context.codegen())
        try:
            content = path.read_bytes()
        except OSError:
            return None
        payload = content[_CHECKSUM_BYTES:]
        if content[:_CHECKSUM_BYTES] != _checksum(path, payload):
            return None
        arguments, parts = pickle.loads(payload)
        if arguments != _arguments(signature):  # a named tuple from a cell is a new class in each process
            return None
        with suppress(OSError):
            os.utime(path)
        return CompileResult._rebuild(context, *parts)

    def save_overload(self, signature: Any, result: Any) -> None:
        # Dynamic globals are addresses, which mean nothing to another process.
        if result.library.has_dynamic_globals or not sources.unchanged():
            return
        path = self._path(signature, result.codegen)
        payload = serialize.dumps((_arguments(signature), result._reduce()))
        try:
            _write(path, _checksum(path, payload) + payload)
            _trim()
        except OSError as error:
            _warn_once(error.strerror)

    def _path(self, signature: Any, codegen: Any) -> Path:
        key = (
            self._digest,
            [_described(kind) for kind in _arguments(signature)],
            (codegen.magic_tuple(), sorted(target_features())),
            (
                sys.implementation.cache_tag,
                sys.abiflags,
                numba.__version__,
                llvmlite.__version__,
                np.__version__,
            ),
            [repr(getattr(config, name)) for name in _SETTINGS],
        )
        return FOLDER / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.kernel"


def cached_njit(signature: str, **options: Any) -> Callable[[Any], Any]:
    """`numba.njit(signature, cache=True)`, for a function that uses nothing of ours from outside its file."""

    def decorate(function: Any) -> Any:
        content = Path(inspect.getfile(function)).read_bytes(), function.__qualname__, signature, options
        compiled = numba.njit(no_cfunc_wrapper=True, **options)(function)
        compiled._cache = DiskCache(hashlib.sha256(repr(content).encode()).hexdigest())
        compiled.compile(signature)
        compiled.disable_compile()
        return compiled

    return decorate


def _arguments(signature: Any) -> tuple[types.Type, ...]:
    return tuple(sigutils.normalize_signature(signature)[0])


def _described(kind: types.Type) -> Any:
    """A named tuple's type is named without its fields, and those say where each member is."""
    if isinstance(kind, types.BaseNamedTuple):
        return kind.instance_class.__module__, kind.name, kind.fields, [*map(_described, kind)]
    return [*map(_described, kind)] if isinstance(kind, types.BaseTuple) else kind.name


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def _write(path: Path, content: bytes) -> None:
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    FOLDER.mkdir(parents=True, exist_ok=True)
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _trim() -> None:
    files = []
    for path in FOLDER.iterdir():
        if _OUR_FILES.fullmatch(path.name):
            with suppress(FileNotFoundError):  # another process is trimming too
                files.append((path.stat(), path))
    kept = 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
        if (kept := kept + status.st_size) > MOST_BYTES:
            path.unlink(missing_ok=True)


@cache
def _warn_once(reason: str) -> None:
    logging.getLogger("bankml").warning(
        "cannot keep compiled kernels in %s (%s), so each start compiles them again; "
        "set BANKML_CACHE to a folder that can be written",
        FOLDER,
        reason,
    )
