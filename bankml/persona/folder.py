"""A persona's files on disk. Hidden ones, such as .git, are no part of it."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from stat import S_ISREG

from bankml.errors import BankmlError
from bankml.files import atomic_write, trying_to

MAX_FILES, MAX_BYTES, MAX_DEPTH = 256, 768 << 20, 8
WRITING, WITHHELD = ".writing", ".withheld"  # empty files, which say so by being there


@contextmanager
def locked(folder: Path) -> Iterator[int]:
    """The lock is on the folder itself, so reading needs no right to write. It yields the descriptor."""
    with trying_to(f"use the persona in {folder}"):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            os.close(descriptor)


def check_name(name: str) -> None:
    parts = name.split("/")
    if (
        not name.isprintable()
        or "\\" in name
        or len(parts) > MAX_DEPTH
        or any(p[:1] in ("", ".") for p in parts)
    ):
        raise BankmlError(
            f"{name!r} cannot be a persona's file: its name must be printable, stay inside the folder, "
            f"and be at most {MAX_DEPTH} deep"
        )


def check_size(files: int, nbytes: int) -> None:
    if files > MAX_FILES or nbytes > MAX_BYTES:
        raise BankmlError(f"a persona holds at most {MAX_FILES} files and {MAX_BYTES >> 20} MiB")


def listing(folder: Path) -> dict[str, tuple[int, int]]:
    """Each file's size, and when it last changed."""
    found: dict[str, tuple[int, int]] = {}
    waiting = [folder]
    while waiting:
        for path in (path for path in waiting.pop().iterdir() if not path.name.startswith(".")):
            check_name(name := path.relative_to(folder).as_posix())
            if S_ISREG((status := path.lstat()).st_mode):
                found[name] = status.st_size, status.st_ctime_ns
                check_size(len(found), sum(size for size, _ in found.values()))
            elif path.is_dir() and not path.is_symlink():
                waiting.append(path)
            else:
                raise BankmlError(f"{path} is a link or a device, and a persona holds plain files only")
    return found


def append(path: Path, after: int, line: bytes) -> None:
    """Whatever an interrupted write left beyond `after` goes first."""
    with path.open("ab") as log:
        log.truncate(after)
        log.write(line + b"\n")
        log.flush()
        os.fsync(log.fileno())


def write_new(folder: Path, files: Mapping[str, bytes], withheld: bool = False) -> None:
    """The whole folder appears at once, readable by its owner alone."""
    for name in files:
        check_name(name)
    with trying_to(f"write {folder}"):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise BankmlError(f"{folder} already exists and is not empty; choose another folder")
        if folder.exists() and folder.samefile("."):
            raise BankmlError("the current folder cannot be replaced; name a new one")
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(".partial", ".", folder.parent))
        try:
            for name, content in {**files, **({WITHHELD: b""} if withheld else {})}.items():
                with atomic_write(draft / name) as file:
                    file.write(content)
            draft.replace(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
