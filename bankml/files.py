"""Where bankml keeps what it makes, and how it writes without losing anything."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs

from bankml.errors import BankmlError


def cache_folder() -> Path:
    """Holds converted and synthetic models. Anything in it can be made again."""
    return Path(os.environ.get("BANKML_CACHE") or platformdirs.user_cache_dir("bankml"))


def file_or_inside(path: str | os.PathLike[str], name: str) -> Path:
    """The file itself, or the one of that name if `path` is a folder."""
    path = Path(path).expanduser()
    return path / name if path.is_dir() else path


@contextmanager
def trying_to(action: str) -> Iterator[None]:
    """Turns an OSError into "cannot ACTION", with its cause."""
    try:
        yield
    except OSError as error:
        raise BankmlError(f"cannot {action}: {error.strerror or error}") from error


def read_text(path: Path, most_bytes: int) -> str:
    try:
        with trying_to(f"read {path}"):
            if path.stat().st_size > most_bytes:
                raise BankmlError(f"{path} is larger than the limit of {most_bytes // 2**20} MiB")
            return path.read_text("utf-8-sig")
    except UnicodeError as error:
        raise BankmlError(f"cannot read {path}: it is not UTF-8 text") from error


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """`path` keeps its old content, or stays absent, unless the whole block succeeds.

    A link is written through, and a file keeps its mode and owner. This does not ask whose file it is:
    a path that a user chose goes through `bankml.outputs`.
    """
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    with trying_to(f"write {path}"):
        target.parent.mkdir(parents=True, exist_ok=True)
        if (replacing := os.path.lexists(target)) and not target.is_file():
            raise BankmlError(f"cannot write {path}: it is not a plain file")
        try:
            # Closed to others until it has the old file's mode, as a reader who got in early would stay in.
            partial.touch(0o600 if replacing else 0o666, exist_ok=False)
            with partial.open("wb") as file:
                if replacing:
                    _copy_access(target, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def _copy_access(old: Path, new: Path) -> None:
    status = old.stat()
    for owner, group in (-1, status.st_gid), (status.st_uid, -1):
        with suppress(PermissionError):  # only root may give a file away
            os.chown(new, owner, group)
    shutil.copystat(old, new)  # with any access control list
