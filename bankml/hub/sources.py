"""Turns whatever a user calls a model into the path of a GGUF file, making and caching it if need be.

The converter and the hub's client are imported on first use: reading a GGUF file needs neither.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from bankml.errors import BankmlError, log
from bankml.gguf.formats import Declared, format_named, is_model_format
from bankml.gguf.guard import admit, inspect
from bankml.gguf.mixtures import is_mixture, target_named
from bankml.hub.cache import cached_path, remove_unheld
from bankml.hub.hf_files import files_read
from bankml.hub.imported import find_imported
from bankml.hub.synthetic import GENERATOR_VERSION, config_named, synthetic_format_named, write_synthetic

DEFAULT_FORMAT = "Q8_0"
CONVERTER_VERSION = 2  # raise it whenever the converted bytes change: cached files carry it in their names

_ON_HUB = re.compile(
    r"(?:(?:https://)?(?:hf|huggingface)\.co/)?(?P<repository>\w[\w.-]{0,95}/\w[\w.-]{0,95})(?::(?P<tag>.+))?",
    re.ASCII,
)


def resolve_source(source: str | os.PathLike[str], progress: bool = True) -> Path:
    """A GGUF path, checkpoint folder or repository id, with an optional `:FORMAT`; or a synthetic model.

    After a repository of GGUF files, the suffix is a quantisation or a file's name.
    """
    return resolve_with_default(source, DEFAULT_FORMAT, progress)


def resolve_with_default(source: str | os.PathLike[str], default: str, progress: bool) -> Path:
    """As `resolve_source`. A checkpoint that is given no format is converted to `default`."""
    text = os.fspath(source)
    if _is_synthetic(text):
        return _synthetic(text, progress)
    if on_hub := _on_hub(text):
        return _from_hub(*on_hub, default, progress)
    place, format = _split_format(text)
    path = _local_path(place)
    if not path.is_dir() and format is None:
        return path
    format = format or default
    family = _family(path.resolve().name, path.resolve(), format)
    return _converted(place, format, family, f"{family}-{_fingerprint(path)}{_definition(format)}", progress)


def locate_source(source: str, progress: bool = True) -> tuple[Path, str | None]:
    """A file or a checkpoint's folder, downloaded if need be, and then the name that its repository has."""
    if _is_synthetic(source):
        return _synthetic(source, progress), None
    if not (on_hub := _on_hub(source)):
        return _local_path(source), None
    repository, tag = on_hub
    if path := _published(repository, tag, progress):
        return path, None
    if tag:
        raise BankmlError(f"{repository} is a checkpoint, so leave out {':' + tag!r}")
    from bankml.hub.hugging_face import download_checkpoint

    folder = cached_path(_family(repository, repository, "checkpoint"))
    return download_checkpoint(repository, folder, progress), repository.split("/")[1]


def _on_hub(source: str) -> tuple[str, str | None] | None:
    """A repository's id, and what follows its colon. A path that exists wins."""
    parts = _ON_HUB.fullmatch(source)
    if not parts or parts["repository"].endswith(".gguf") or _existing(source):
        return None
    return None if _existing(source[: parts.end("repository")]) else (parts["repository"], parts["tag"])


def _from_hub(repository: str, tag: str | None, default: str, progress: bool) -> Path:
    format = (tag or default).upper()
    family = _family(repository, repository, format)
    stem = family + _definition(format) if is_model_format(format) or is_mixture(format) else None
    is_converted = stem and _is_whole(cached_path(_file_name(stem)))
    if not is_converted and (path := _published(repository, tag, progress)):
        return path
    return _converted(repository, str(target_named(format)), family, stem or family, progress)


def _published(repository: str, tag: str | None, progress: bool) -> Path | None:
    """The repository's own GGUF file, fetched once. None if it is a checkpoint."""
    folder = cached_path(f"{_readable(repository)}@{_digest([repository, tag and tag.lower()])}")
    if path := next(filter(_is_whole, sorted(folder.glob("*.[gG][gG][uU][fF]"))), None):
        return path
    from bankml.hub.hugging_face import download_gguf

    return download_gguf(repository, tag, folder, progress)


def _family(name: str, origin: object, format: str) -> str:
    """What the names of all conversions of one source to one format start with."""
    return f"{_readable(name)}@{_digest([origin])}-{format}"


def _definition(format: str) -> str:
    """What a cached file's name needs, to tell one definition of a format from another."""
    found = None if is_mixture(format) else format_named(format)
    return f"-{found.digest}" if isinstance(found, Declared) else ""


def _file_name(stem: str) -> str:
    return f"{stem}-v{CONVERTER_VERSION}.gguf"


def _converted(source: str, format: str, family: str, stem: str, progress: bool) -> Path:
    def make(out: Path) -> None:
        from bankml.hub.convert import convert

        found, name = locate_source(source, progress)
        for note in convert(found, out, format, name, progress):
            log.warning("%s: %s", family.partition("@")[0], note)

    return _cached(_file_name(stem), make, outdated=f"{family}-*.gguf")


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
    config_named(name)
    family, ending = f"synthetic-{name}-{format}", f"-seed{seed}-v{GENERATOR_VERSION}.gguf"
    return _cached(
        family + _definition(format) + ending,
        lambda out: write_synthetic(out, name, format, seed, progress),
        outdated=f"{family}-*{ending}",  # those of other definitions
    )


def _split_format(source: str) -> tuple[str, str | None]:
    """A path that exists is taken whole, colons and all."""
    parts = re.fullmatch(r"(.{2,}|\.):(\w+)", source)
    if not parts or _existing(source):
        return source, None
    return parts[1], str(target_named(parts[2]))


def _existing(place: str) -> Path | None:
    # Unlike pathlib's, these two do not raise for an unknown user or an overlong name.
    expanded = os.path.expanduser(place)  # noqa: PTH111
    return Path(expanded) if os.path.exists(expanded) else None  # noqa: PTH110


def _local_path(place: str) -> Path:
    if path := _existing(place):
        return path
    if imported := find_imported(place):
        return imported.path
    raise BankmlError(
        f"no such file or folder: {place!r}. A model is a GGUF file, a checkpoint's folder, "
        "a Hugging Face id such as owner/name, an imported model's name, or synthetic:NAME:FORMAT"
    )


def _fingerprint(path: Path) -> str:
    """Changes when any file that a conversion reads does."""
    files = files_read(path) if path.is_dir() else admit(path)[0].paths
    statuses = {file.name: file.stat() for file in files}
    return _digest(
        (name, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for name, status in statuses.items()
    )


def _digest(parts: Iterable[object]) -> str:
    return hashlib.sha256(ascii(list(parts)).encode()).hexdigest()[:10]


def _readable(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]+", "_", name.rpartition("/")[2].removesuffix(".gguf"))[:80]


def _is_whole(path: Path) -> bool:
    return inspect(path).verdict == "play"


def _cached(file_name: str, make: Callable[[Path], None], outdated: str) -> Path:
    """Other files that match the pattern `outdated` are removed."""
    if not _is_whole(path := cached_path(file_name)):
        make(path)
    remove_unheld({*path.parent.glob(outdated)} - {path})
    return path
