"""Turns whatever a user calls a model into the path of a GGUF file, making and caching it if need be."""

import hashlib
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path

from bankml.errors import BankmlError
from bankml.files import cache_folder
from bankml.gguf.formats import model_format_named
from bankml.gguf.guard import admit, inspect
from bankml.gguf.synthetic import GENERATOR_VERSION, geometry_named, write_synthetic


def resolve_source(source: str | os.PathLike[str], progress: bool = True) -> Path:
    text = os.fspath(source)
    if text.lower().startswith("synthetic:"):
        return _synthetic(text, progress)
    return Path(text)


def _synthetic(source: str, progress: bool) -> Path:
    parts = re.fullmatch(r"synthetic:([^:]+):([^:]+)(?::([0-9]{1,18}))?", source.lower())
    if not parts:
        raise BankmlError(
            f"{source!r} is not synthetic:NAME:FORMAT or synthetic:NAME:FORMAT:SEED, with a whole seed of "
            "up to 18 digits; an example is synthetic:bonsai-8b:Q1_0"
        )
    name, format, seed = parts[1], model_format_named(parts[2]).name, int(parts[3] or 0)
    geometry_named(name)
    file_name = f"synthetic-{name}-{format}-seed{seed}-v{GENERATOR_VERSION}.gguf"
    return _cached(file_name, lambda path: write_synthetic(path, name, format, seed, progress))


def _cached(file_name: str, make: Callable[[Path], None]) -> Path:
    path = cache_folder() / "models" / file_name
    if inspect(path).verdict != "play":
        make(path)
    return path
