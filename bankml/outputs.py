"""The one rule for what a command or an export may replace or remove.

That is only a file of the same kind that bankml wrote, and never an input. A file is known by its content,
so one from an earlier release, another machine or a git clone is known too.
"""

import json
import os
import re
import stat
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bankml.errors import BankmlError
from bankml.files import atomic_write, trying_to

_MAX_TEXT_BYTES = 256 << 20
_MAX_LINKS = 40  # as Linux follows
_DESCRIPTORS = re.compile(r"/dev/fd|/proc/.+/fd")

Inputs = Iterable[str | os.PathLike[str] | None]


@dataclass(frozen=True)
class Kind:
    """`recognises` says whether bankml wrote a plain file as one. A ValueError or BankmlError means no."""

    noun: str
    recognises: Callable[[Path], object]
    in_place: bool = False  # written where it lies, so its hard links stay whole


@dataclass(frozen=True)
class Output:
    path: Path
    kind: Kind


NEW = Kind("file", lambda path: False)  # replaces nothing


def check(outputs: Iterable[Output], inputs: Inputs = (), removing: bool = False) -> None:
    """Raises unless every output may be written, or removed. Call it before any long work."""
    read = {_identity(os.path.expanduser(path)): path for path in inputs if path}  # noqa: PTH111
    written: dict[object, Path] = {}
    for output in outputs:
        path, identity = output.path, _identity(output.path)
        with trying_to(f"write to {path}"):
            if identity in read:
                objection: str | None = f"it is the input {read[identity]}"
            elif identity in written:
                objection = f"it is also the output {written[identity]}"
            else:
                objection = _objection(output, removing)
        if objection:
            raise BankmlError(f"cannot {'remove' if removing else 'write'} {path}: {objection}")
        written[identity] = path


def write(contents: Mapping[Output, bytes], inputs: Inputs = ()) -> None:
    """No file is touched until all have passed the check and are on the disk."""
    check(contents, inputs)
    with ExitStack() as stack:
        for output, content in contents.items():
            file = stack.enter_context(atomic_write(output.path))
            file.write(content)
            file.flush()


def remove(outputs: Iterable[Output]) -> None:
    """In order. Of a link, only the link goes."""
    check(outputs := list(outputs), removing=True)
    for output in outputs:
        with trying_to(f"remove {output.path}"):
            output.path.unlink(missing_ok=True)


def same_file(a: Path, b: Path) -> bool:
    return _identity(a) == _identity(b)


def text_in(path: Path, most_bytes: int = _MAX_TEXT_BYTES) -> str:
    """Its start, whatever line ends or byte order mark git or an editor gave it."""
    with path.open(encoding="utf-8-sig") as file:
        return file.read(min(most_bytes, path.stat().st_size))


def json_in(path: Path) -> Any:
    return json.loads(text_in(path))


def json_kind(noun: str, *keys: str, more: bool = True) -> Kind:
    """One object with these keys, and with others too only if `more`."""

    def recognises(path: Path) -> bool:
        found = set(value) if isinstance(value := json_in(path), dict) else set()
        return found >= set(keys) if more else found == set(keys)

    return Kind(noun, recognises)


def text_kind(noun: str, start: str, most_bytes: int = _MAX_TEXT_BYTES) -> Kind:
    """Text that starts with a match of this regular expression."""
    return Kind(noun, lambda path: re.match(start, text_in(path, most_bytes)))


def _identity(path: str | os.PathLike[str]) -> object:
    """The same for every name of a file, even of one that is yet to be made."""
    try:
        status = Path(path).stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def _objection(output: Output, removing: bool) -> str | None:
    path, kind = output.path, output.kind
    if _is_descriptor(path):
        return "it is an open stream; give the name of a file"
    try:
        status = path.stat()
    except FileNotFoundError:
        status = None
    if status and not stat.S_ISREG(status.st_mode):
        return "it is a folder, a pipe or a device; give the name of a file"
    if status and status.st_size and not _recognises(kind, path):
        return (
            f"it is not {_with_article(kind.noun)} that bankml wrote. Move it away, or choose another place"
        )
    if removing:
        return None
    if status and not (status.st_mode & 0o222 and os.access(path, os.W_OK)):
        return "it is read-only"
    if status and status.st_nlink > 1 and not kind.in_place:
        return "it has another hard link, from which a new file would part it. Delete this one first"
    nearest = next(folder for folder in Path(os.path.realpath(path)).parents if folder.exists())
    tempfile.TemporaryFile(dir=nearest).close()
    return None


def _with_article(noun: str) -> str:
    return f"an {noun}" if noun[0] in "aeio" else f"a {noun}"


def _recognises(kind: Kind, path: Path) -> bool:
    try:
        return bool(kind.recognises(path))
    except (BankmlError, ValueError, RecursionError):
        return False


def _is_descriptor(path: Path) -> bool:
    """As /dev/stdout is. It may lead to a plain file, to which the shell was told to append."""
    for _ in range(_MAX_LINKS):
        if _DESCRIPTORS.fullmatch(os.path.realpath(path.parent)):
            return True
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return False
