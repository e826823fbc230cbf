"""Turns whatever a user calls a model into the path of a GGUF file, making and caching it if need be.

The converter and the hub's client are imported on first use: reading a GGUF file needs neither.
"""

import hashlib
import logging
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from bankml.errors import BankmlError
from bankml.files import cache_folder
from bankml.gguf.formats import model_format_named
from bankml.gguf.guard import admit, inspect
from bankml.gguf.imported import find_imported
from bankml.gguf.synthetic import GENERATOR_VERSION, geometry_named, synthetic_format_named, write_synthetic

DEFAULT_FORMAT = "Q8_0"
CONVERTER_VERSION = 1  # raise it whenever the converted bytes change: cached files carry it in their names

_REPOSITORY = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_log = logging.getLogger("bankml")


def resolve_source(source: str | os.PathLike[str], progress: bool = True) -> Path:
    """A GGUF path, checkpoint folder or repository id, with an optional `:FORMAT`; or a synthetic model."""
    text = os.fspath(source)
    if _is_synthetic(text):
        return _synthetic(text, progress)
    place, format = _split_format(text)
    path = _local_path(place)
    if path and not path.is_dir() and format is None:
        return path
    format = format or DEFAULT_FORMAT
    label = _readable(path.resolve().name if path else place)
    family = f"{label}@{_digest([path.resolve() if path else place])}-{format}"
    state = f"-{_fingerprint(path)}" if path else ""

    def make(out: Path) -> None:
        for note in convert_source(place, out, format, progress):
            _log.warning("%s: %s", label, note)
        for outdated in {*out.parent.glob(f"{family}-*.gguf")} - {out}:
            outdated.unlink(missing_ok=True)

    return _cached(f"{family}{state}-v{CONVERTER_VERSION}.gguf", make)


def convert_source(source: str, out: Path, format: str, progress: bool = True) -> list[str]:
    """Writes `source` to `out`, and returns what the user should be told."""
    from bankml.gguf.convert import convert

    model_format_named(format)
    path, name = locate_source(source, progress)
    return convert(path, out, format, name, progress)


def locate_source(source: str, progress: bool = True) -> tuple[Path, str | None]:
    """A file or a checkpoint's folder, downloaded if need be, and then the name that its repository has."""
    if path := _synthetic(source, progress) if _is_synthetic(source) else _local_path(source):
        return path, None
    from bankml.gguf.hub import download_checkpoint

    return download_checkpoint(source, progress), source.split("/")[1]


def _is_synthetic(source: str) -> bool:
    return source.lower().startswith("synthetic:")


def _synthetic(source: str, progress: bool) -> Path:
    parts = re.fullmatch(r"synthetic:([^:]+):([^:]+)(?::([0-9]{1,20}))?", source.lower())
    if not parts:
        raise BankmlError(
            f"{source!r} is not synthetic:NAME:FORMAT or synthetic:NAME:FORMAT:SEED, with a whole seed of "
            "up to 20 digits; an example is synthetic:bonsai-8b:Q1_0"
        )
    name, format, seed = parts[1], synthetic_format_named(parts[2]), int(parts[3] or 0)
    geometry_named(name)
    file_name = f"synthetic-{name}-{format}-seed{seed}-v{GENERATOR_VERSION}.gguf"
    return _cached(file_name, lambda path: write_synthetic(path, name, format, seed, progress))


def _split_format(source: str) -> tuple[str, str | None]:
    """A path that exists is taken whole, colons and all."""
    parts = re.fullmatch(r"(.{2,}|\.):(\w+)", source)
    if not parts or _existing(source):
        return source, None
    return parts[1], model_format_named(parts[2]).name


def _existing(place: str) -> Path | None:
    # Unlike pathlib's, these two do not raise for an unknown user or an overlong name.
    expanded = os.path.expanduser(place)  # noqa: PTH111
    return Path(expanded) if os.path.exists(expanded) else None  # noqa: PTH110


def _local_path(place: str) -> Path | None:
    """None for a repository id."""
    if path := _existing(place):
        return path
    if imported := find_imported(place):
        return imported.path
    if _REPOSITORY.fullmatch(place) and not place.lower().endswith(".gguf"):
        return None
    raise BankmlError(
        f"no such file or folder: {place!r}. A model is a GGUF file, a checkpoint's folder, "
        "a Hugging Face id such as owner/name, an imported model's name, or synthetic:NAME:FORMAT"
    )


def _fingerprint(path: Path) -> str:
    """Changes when any file that a conversion reads does."""
    if path.is_dir():
        found = [*path.glob("[!.]*"), *path.glob("additional_chat_templates/*")]
        files = sorted(file for file in found if file.is_file() and file.suffix.lower() != ".gguf")
    else:
        files = list(admit(path)[0].paths)
    statuses = {file.name: file.stat() for file in files}
    return _digest(
        (name, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for name, status in statuses.items()
    )


def _digest(parts: Iterable[object]) -> str:
    return hashlib.sha256(ascii(list(parts)).encode()).hexdigest()[:10]


def _readable(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]+", "_", name.rpartition("/")[2].removesuffix(".gguf"))[:80]


def _cached(file_name: str, make: Callable[[Path], None]) -> Path:
    path = cache_folder() / "models" / file_name
    if inspect(path).verdict != "play":
        make(path)
    return path
