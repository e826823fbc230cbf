"""Converted and synthetic models are cached. An outdated one is deleted only when no process holds it."""

import fcntl
import os
import weakref
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from bankml.files import cache_folder


def cached_path(name: str) -> Path:
    return cache_folder() / "models" / name


class Hold:
    """While this lives, `remove_unheld` leaves the file alone. Files elsewhere are not locked."""

    def __init__(self, path: Path) -> None:
        if path.resolve() == cached_path(path.name).resolve():
            # Where a file system has no locks, `remove_unheld` gets none either, and so deletes nothing.
            with suppress(OSError):
                descriptor = os.open(path, os.O_RDONLY)
                weakref.finalize(self, os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_SH)


def remove_unheld(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError), path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()
