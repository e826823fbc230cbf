"""`bankml.pull`, and looking after what it has imported."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from bankml import outputs
from bankml.errors import BankmlError
from bankml.gguf import inspect, open_model
from bankml.hub.catalogue import CATALOGUE
from bankml.hub.convert import convert
from bankml.hub.download import UNFINISHED, Remote, download, downloading_to, require_space
from bankml.hub.hugging_face import fetch_checked
from bankml.hub.imported import (
    RECORD,
    RECORD_FILE,
    ImportedModel,
    checked_name,
    find_imported,
    imported_names,
    models_folder,
    own_files,
    write_record,
)
from bankml.hub.resolving import ResolvedSource, from_hugging_face, from_ollama, from_url, hub_address
from bankml.hub.verify import quantisation_errors
from bankml.outputs import NEW, Kind, Output


def pull(
    source: str,
    name: str | None = None,
    *,
    sha256: str | None = None,
    revision: str | None = None,
    progress: bool = True,
) -> ImportedModel:
    """Imports a model, which is then a source by its `name`.

    `source` is "OWNER/REPOSITORY[:FILE or QUANTISATION]" on Hugging Face or its address there, another URL,
    which needs its `sha256`, "ollama:NAME[:TAG]", or a name from the catalogue.
    """

    def tell(news: str) -> None:
        if progress:
            print("".join(c if c.isprintable() else " " for c in news), file=sys.stderr)

    if listed := CATALOGUE.get((source := source.strip()).lower()):
        name, source = name or source, listed.source
    name = name and checked_name(name)
    resolved = _resolve(source, sha256, revision)
    name = name or resolved.name
    with _working() as work:
        if old := find_imported(name):
            return _already_there(old, resolved, tell)
        home = models_folder() / name
        outputs.check(Output(home / file, NEW) for file in (*_file_names(resolved), RECORD_FILE))
        tell(f"{resolved.source}: the licence is {resolved.licence or 'not stated'}")
        folder = work / "model"
        folder.mkdir()
        path = resolved.local[0] if resolved.local else _fetched(resolved, folder, progress, tell)
        file = open_model(path)
        if resolved.local and file.sha256() != resolved.local[1]:
            raise BankmlError(f"{path} has the hash {file.sha256()}, and not the one that Ollama recorded")
        own_licence = file.metadata.get("general.license")
        record = ImportedModel(
            version=1,
            name=name,
            file=str(path) if resolved.local else path.name,
            sha256=file.sha256(),
            nbytes=file.nbytes,
            source=resolved.source,
            revision=resolved.revision,
            licence=resolved.licence or (own_licence if isinstance(own_licence, str) else None),
            imported=datetime.now(UTC).isoformat(timespec="seconds"),
        )
        write_record(folder, record)
        _move_in(folder, home)
        _forget_downloads(resolved)
    return record


def verify(name: str) -> ImportedModel:
    record = find_imported(name)
    if record is None:
        raise _unknown(name)
    if open_model(record.path).sha256() != record.sha256:
        raise BankmlError(f"{record.path} has changed since it was imported")
    return record


def remove(name: str) -> list[Path]:
    """Returns what else was in the model's folder, and stays there. A file in Ollama's store stays too."""
    if name.lower() not in imported_names():
        raise _unknown(name)
    with _working():
        folder = models_folder() / name.lower()
        files = own_files(folder)
        model = Kind("model", files.__contains__)
        # The record goes last, so that an interrupted removal can be run again.
        outputs.remove([*(Output(path, model) for path in files), Output(folder / RECORD_FILE, RECORD)])
        if not (left := sorted(folder.iterdir())) and not folder.is_symlink():
            folder.rmdir()
    return left


def remove_unfinished() -> None:
    with _working():
        for partial in (models_folder() / UNFINISHED).glob("*.partial"):
            partial.unlink()


def _unknown(name: str) -> BankmlError:
    return BankmlError(
        f"no imported model is named {name!r}; there are: {', '.join(imported_names()) or 'none'}"
    )


def _resolve(source: str, sha256: str | None, revision: str | None) -> ResolvedSource:
    if not sha256 and (address := hub_address(source)):
        source, revision = address[0], revision or address[1]
    scheme, _, rest = source.partition(":")
    is_url, is_ollama = scheme.lower() in ("http", "https"), scheme.lower() == "ollama"
    if (sha256 and not is_url) or (revision and (is_url or is_ollama)):
        raise BankmlError("a sha256 goes with a URL, and a revision with a Hugging Face repository")
    if is_url:
        return from_url(source, sha256)
    return from_ollama(rest) if is_ollama else from_hugging_face(source, revision)


def _already_there(
    old: ImportedModel, resolved: ResolvedSource, tell: Callable[[str], None]
) -> ImportedModel:
    is_same_content = resolved.revision is not None or resolved.files[0].digest == old.sha256
    if (old.source, old.revision) != (resolved.source, resolved.revision) or not is_same_content:
        raise BankmlError(f"another model is already named {old.name!r}; remove it, or give another name")
    tell(f"{old.name} is already imported")
    return verify(old.name)


@contextmanager
def _working() -> Iterator[Path]:
    """An empty folder beside the models. Imports take turns, so any older such folder was abandoned."""
    with downloading_to(models_folder()) as root:
        for abandoned in root.glob("work-*"):
            shutil.rmtree(abandoned)
        with tempfile.TemporaryDirectory(prefix="work-", dir=root) as work:
            yield Path(work)


def _file_names(resolved: ResolvedSource) -> list[str]:
    return [f"{resolved.name}.gguf"] if resolved.convert_to else [remote.name for remote in resolved.files]


def _move_in(folder: Path, home: Path) -> None:
    """A folder that holds a user's files takes the model's one by one, and the record last."""
    if not os.path.lexists(home):
        folder.rename(home)
        return
    names = [*(path.name for path in own_files(folder)), RECORD_FILE]
    outputs.check(Output(home / name, NEW) for name in names)
    for name in names:
        shutil.move(folder / name, home / name)


def _partial(digest: str) -> Path:
    return models_folder() / UNFINISHED / f"{digest}.partial"


def _forget_downloads(resolved: ResolvedSource) -> None:
    for remote in resolved.files:
        _partial(remote.digest).unlink(missing_ok=True)


def _fetched(resolved: ResolvedSource, folder: Path, progress: bool, tell: Callable[[str], None]) -> Path:
    """Downloads stay under their hashes until the import ends, so that an interrupted one can resume."""
    total = sum(remote.nbytes or 0 for remote in resolved.files)
    partials = [_partial(remote.digest) for remote in resolved.files]
    have = sum(partial.stat().st_size for partial in partials if partial.exists())
    require_space(folder, total * (2 if resolved.convert_to else 1) - have)
    into = folder.with_name("checkpoint") if resolved.convert_to else folder

    def fetch(remote: Remote, path: Path) -> None:
        download(remote, _partial(remote.digest), progress)
        os.link(_partial(remote.digest), path)

    fetch_checked(resolved.files, into, fetch)
    path = folder / _file_names(resolved)[0]
    if resolved.convert_to:
        for note in convert(
            into, path, resolved.convert_to, resolved.source.split("/")[1].split(":")[0], progress
        ):
            tell(f"note: {note}")
        quantisation_errors(into, path, progress)
    elif (inspection := inspect(path)).verdict != "play":
        _forget_downloads(resolved)  # they are the published bytes, so another try would end alike
        raise BankmlError(f"{resolved.source} is refused: {'; '.join(inspection.reasons)}")
    return path
