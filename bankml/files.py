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


def read_text(path: Path, most_bytes: int) -> str:
    try:
        if path.stat().st_size > most_bytes:
            raise BankmlError(f"{path} is larger than the limit of {most_bytes // 2**20} MiB")
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise BankmlError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise BankmlError(f"cannot read {path}: it is not UTF-8 text") from error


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
