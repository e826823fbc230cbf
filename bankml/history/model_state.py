"""Which weights a model's name stands for on this host, so that a sweep notices when they are replaced."""

import hashlib
import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from bankml.errors import BankmlError
from bankml.gguf import inspect
from bankml.gguf.shards import Stamp, stamp_of
from bankml.hub.imported import find_imported
from bankml.hub.sources import resolve_source

_UNREADABLE = "unreadable"  # its cells then fail, and say why


def located(source: str) -> tuple[str, str]:
    """The source with any path made absolute, as workers start elsewhere, and a digest of its local files."""
    for place in filter(None, (source, source.rpartition(":")[0])):
        name = source
        try:
            if os.path.exists(expanded := os.path.expanduser(place)):  # noqa: PTH110, PTH111 (never raise)
                path = Path(expanded).absolute()
                name = f"{path}{source.removeprefix(place)}"
                return name, _digest(path)
            if imported := find_imported(place):
                return name, _digest(imported.path)
        except (BankmlError, OSError):
            return name, _UNREADABLE
    return source, ""


def model_state(source: str) -> str:
    """As `located`, and for a repository too, which is fetched. A synthetic model follows from the code."""
    if (state := located(source)[1]) or source.lower().startswith("synthetic:"):
        return state
    try:
        return _digest(resolve_source(source, progress=False))
    except (BankmlError, OSError):
        return _UNREADABLE


def _digest(path: Path) -> str:
    """By content, as a copy can keep its size and time. A GGUF file counts with all its shards."""
    files: Iterable[Path]
    if path.is_dir():
        files = (file for file in path.glob("[!.]*") if file.suffix.lower() != ".gguf")
    else:
        files = {path, *inspect(path).paths}
    digests = (_sha256(file, stamp_of(file.stat())) for file in sorted(files) if file.is_file())
    return hashlib.sha256(b"".join(digests)).hexdigest()[:12]


@cache
def _sha256(path: Path, stamp: Stamp) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
