"""Where bankml keeps what it makes, and how it writes without losing anything."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import platformdirs

from bankml.errors import BankmlError


def cache_folder() -> Path:
    """Holds converted and synthetic models. Anything in it can be made again."""
    return Path(os.environ.get("BANKML_CACHE") or platformdirs.user_cache_dir("bankml"))


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """`path` keeps its old content, or stays absent, unless the whole block succeeds."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise BankmlError(f"cannot write {path}: {error.strerror or error}") from error
