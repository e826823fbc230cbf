"""Fetches from Hugging Face what a source needs: a GGUF file, or the files that a conversion reads."""

import glob
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, RepoFile, get_session, hf_hub_download, hf_hub_url, snapshot_download
from huggingface_hub.utils import build_hf_headers

from bankml.errors import BankmlError
from bankml.gguf.convert import check_settings
from bankml.gguf.formats import FILE_TYPES
from bankml.gguf.guard import DownloadGuard
from bankml.gguf.hf_config import read_geometry
from bankml.gguf.hf_files import CONFIG, SETTINGS_FILES, WEIGHTS, chosen_gguf, is_checkpoint, weight_files
from bankml.progress import Bar

_TIMEOUT_SECONDS = 60


class _Silent(Bar):
    def __init__(self, *args: object, **options: object) -> None:
        super().__init__(*args, **options | {"disable": True})


def download_checkpoint(repository: str, progress: bool) -> Path:
    """The weights come last, so that a model which cannot be converted costs no gigabytes."""
    config = _snapshot(repository, [CONFIG], progress=False) / CONFIG
    if not config.exists():
        raise BankmlError(f"{repository} has no {CONFIG}, so it is not a checkpoint")
    read_geometry(config)
    check_settings(_snapshot(repository, SETTINGS_FILES, progress=False))
    folder = _snapshot(repository, [*SETTINGS_FILES, WEIGHTS], progress)
    weights = [glob.escape(path.name) for path in weight_files(folder)]
    return _snapshot(repository, SETTINGS_FILES + weights, progress)


def download_gguf(repository: str, wanted: str | None, folder: Path, progress: bool) -> Path | None:
    """The file, or its first shard. None for a checkpoint, which is to be converted instead."""
    is_convertible = wanted is None or wanted.upper() in FILE_TYPES
    try:
        with _fetching(repository):
            revision = HfApi().model_info(repository).sha
            tree = HfApi().list_repo_tree(repository, recursive=True, revision=revision)
            files = {entry.path: entry for entry in tree if isinstance(entry, RepoFile)}
    except BankmlError:
        if is_convertible:  # offline, the hub's cache may hold the checkpoint; if not, that download says why
            return None
        raise
    if is_convertible and is_checkpoint(files):
        return None
    chosen = chosen_gguf(repository, files, wanted)
    # Shards wait apart until all their hashes are right. An interrupted download finds them there.
    fetched = [
        _checked_file(repository, revision, files[path], folder / ".unfinished", progress) for path in chosen
    ]
    paths = [path.replace(folder / path.name) for path in fetched]
    return paths[0] if paths else None


def _checked_file(
    repository: str, revision: str | None, file: RepoFile, folder: Path, progress: bool
) -> Path:
    url, guard = hf_hub_url(repository, file.path, revision=revision), DownloadGuard(file.path, file.size)
    with _fetching(repository):
        with get_session().stream(
            "GET", url, headers=build_hf_headers(), follow_redirects=True, timeout=_TIMEOUT_SECONDS
        ) as response:
            for chunk in response.iter_bytes() if response.is_success else ():
                guard.feed(chunk)
                if guard.has_passed:
                    break
        bar: Any = Bar if progress else _Silent
        path = Path(
            hf_hub_download(repository, file.path, revision=revision, local_dir=folder, tqdm_class=bar)
        )
    if file.lfs:
        with path.open("rb") as fetched:
            found = hashlib.file_digest(fetched, "sha256").hexdigest()
        if found != file.lfs.sha256:
            path.unlink()
            raise BankmlError(f"{file.path} has the hash {found}, and not the published {file.lfs.sha256}")
    return path


def _snapshot(repository: str, patterns: list[str], progress: bool) -> Path:
    with _fetching(repository):
        bar: Any = Bar if progress else _Silent
        return Path(snapshot_download(repository, allow_patterns=patterns, tqdm_class=bar))


@contextmanager
def _fetching(repository: str) -> Iterator[None]:
    try:
        yield
    except BankmlError:
        raise
    except Exception as error:  # the hub's client lets its transport's own errors through
        cause = " ".join(str(error).split())
        raise BankmlError(
            f"{repository!r} is not a local path, and fetching it from Hugging Face failed: {cause:.400}"
        ) from error
