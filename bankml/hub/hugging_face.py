"""The only code that speaks to Hugging Face. `bankml.load` and `bankml.pull` both come this way."""

import glob
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from filelock import FileLock
from huggingface_hub import HfApi, RepoFile, hf_hub_url, snapshot_download
from huggingface_hub.errors import GatedRepoError
from huggingface_hub.utils import build_hf_headers

from bankml.errors import BankmlError
from bankml.gguf import inspect
from bankml.gguf.formats import FILE_TYPES
from bankml.hub.convert import check_settings
from bankml.hub.download import Remote, download
from bankml.hub.hf_config import checkpoint_config
from bankml.hub.hf_files import CONFIG, SETTINGS_FILES, WEIGHTS, chosen_gguf, is_checkpoint, weight_files
from bankml.progress import Bar


@dataclass(frozen=True)
class Listing:
    repository: str
    commit: str | None
    licence: str | None
    files: dict[str, RepoFile]

    def remote(self, path: str, name: str) -> Remote:
        entry, url = self.files[path], hf_hub_url(self.repository, path, revision=self.commit)
        digest = entry.lfs.sha256 if entry.lfs else entry.blob_id
        if ".." in PurePosixPath(name).parts or not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", digest):
            raise BankmlError(f"{self.repository} lists {path!r} with a name or a hash that cannot be used")
        return Remote(name, url, digest, entry.size, build_hf_headers())


def list_repository(repository: str, revision: str | None = None) -> Listing:
    try:
        info = HfApi().model_info(repository, revision=revision)
        if info.gated:  # its files are listed for anyone, and refused only when they are fetched
            HfApi().auth_check(repository)
        tree = HfApi().list_repo_tree(repository, recursive=True, revision=info.sha)
        files = {entry.path: entry for entry in tree if isinstance(entry, RepoFile)}
    except GatedRepoError as error:
        raise BankmlError(
            f"{repository} is gated: ask for access on its Hugging Face page, and then set HF_TOKEN"
        ) from error
    except Exception as error:  # the hub's client lets its transport's own errors through
        raise BankmlError(f"cannot list {repository!r} on Hugging Face: {_cause(error)}") from error
    card: Any = info.card_data or {}
    licence = card.get("license_name") or card.get("license")
    return Listing(repository, info.sha, ", ".join(licence) if isinstance(licence, list) else licence, files)


def download_gguf(repository: str, wanted: str | None, folder: Path, progress: bool) -> Path | None:
    """The file, or its first shard. None for a checkpoint, which is to be converted instead."""
    is_convertible = wanted is None or wanted.upper() in FILE_TYPES
    try:
        listing = list_repository(repository)
    except BankmlError as error:
        if is_convertible:  # offline, the hub's cache may hold the checkpoint; if not, that download says why
            return None
        raise BankmlError(f"{repository!r} is not a local path; {error}") from error
    if is_convertible and is_checkpoint(listing.files):
        return None
    paths = chosen_gguf(repository, listing.files, wanted)
    shards = [listing.remote(path, PurePosixPath(path).name) for path in paths]
    return _download_shards(shards, folder, progress) if shards else None


def _download_shards(shards: list[Remote], folder: Path, progress: bool) -> Path:
    """They wait apart until all their hashes are right. An interrupted download finds them there."""
    unfinished = folder / ".unfinished"
    partials = {shard.name: unfinished / f"{shard.name}.partial" for shard in shards}
    try:
        unfinished.mkdir(parents=True, exist_ok=True)
        with FileLock(unfinished / "lock"):
            # Another process may have fetched them while this one waited.
            if inspect(folder / shards[0].name).verdict != "play":
                for shard in shards:
                    download(shard, partials[shard.name], progress)
                for name, partial in partials.items():
                    partial.replace(folder / name)
    except OSError as error:
        raise BankmlError(f"cannot write in {folder}: {error.strerror or error}") from error
    return folder / shards[0].name


def download_checkpoint(repository: str, progress: bool) -> Path:
    """Into Hugging Face's own cache, which transformers shares and which answers offline.

    The weights come last, so that a model which cannot be converted costs no gigabytes.
    """
    config = _snapshot(repository, [CONFIG], progress=False) / CONFIG
    if not config.exists():
        raise BankmlError(f"{repository} has no {CONFIG}, so it is not a checkpoint")
    checkpoint_config(config)
    check_settings(_snapshot(repository, SETTINGS_FILES, progress=False))
    folder = _snapshot(repository, [*SETTINGS_FILES, WEIGHTS], progress)
    weights = [glob.escape(path.name) for path in weight_files(folder)]
    return _snapshot(repository, SETTINGS_FILES + weights, progress)


class _Silent(Bar):
    def __init__(self, *args: object, **options: object) -> None:
        super().__init__(*args, **options | {"disable": True})


def _snapshot(repository: str, patterns: list[str], progress: bool) -> Path:
    bar: Any = Bar if progress else _Silent
    try:
        return Path(snapshot_download(repository, allow_patterns=patterns, tqdm_class=bar))
    except Exception as error:
        raise BankmlError(
            f"{repository!r} is not a local path, and fetching it from Hugging Face failed: {_cause(error)}"
        ) from error


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:400]
