"""Keeps each step's result in the cache as it is found, so that interrupted work goes on where it stopped."""

import hashlib
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from bankml.bench.machine import bankml_sha256
from bankml.engine import Engine
from bankml.errors import BankmlError
from bankml.files import atomic_write, cache_folder
from bankml.gguf import Format


class Journal:
    """Of one model, its kernels, this very bankml, and whatever else `about` says."""

    def __init__(self, engine: Engine, *about: object) -> None:
        model = engine.file.sha256(), engine.model.summary, engine.plan.options, engine.plan.ops, engine.kv
        self._folder = cache_folder() / "trials" / _digest(bankml_sha256(), *model, *about)
        self.reused = 0

    def entry(self, key: tuple[object, ...], compute: Callable[[], np.ndarray]) -> np.ndarray:
        path = self._folder / f"{_digest(*key)}.npy"
        with suppress(OSError, ValueError, EOFError):
            found: np.ndarray = np.load(path)
            self.reused += 1
            return found
        found = compute()
        with suppress(BankmlError), atomic_write(path) as file:  # a full cache only stops it from resuming
            np.save(file, found)
        return found


def _digest(*parts: object) -> str:
    return hashlib.sha256(b"\0".join(map(_bytes_of, parts))).hexdigest()[:24]


def _bytes_of(part: object) -> bytes:
    if isinstance(part, np.ndarray):
        return ascii(part.shape).encode() + part.tobytes()
    return ascii((part.name, getattr(part, "digest", "")) if isinstance(part, Format) else part).encode()
