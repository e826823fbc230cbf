"""The only code that speaks to Hugging Face. `bankml.load` and `bankml.pull` both come this way.

The hub's client lists a repository, and `download` fetches its files: the client's own download checks no
hash, and starts again from nothing after an interrupt.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import HfApi, RepoFile, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError
from huggingface_hub.utils import build_hf_headers

from bankml.errors import BankmlError
from bankml.gguf import inspect
from bankml.gguf.formats import is_model_format
from bankml.hub.convert import check_settings
from bankml.hub.download import Remote, download, downloading_to
from bankml.hub.hf_config import checkpoint_config
from bankml.hub.hf_files import (
    CONFIG,
    checkpoint_paths,
    chosen_gguf,
    is_checkpoint,
    weight_files,
)
from bankml.hub.imported import name_from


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
        cause = " ".join(str(error).split())[:400]
        raise BankmlError(f"cannot list {repository!r} on Hugging Face: {cause}") from error
    card: Any = info.card_data or {}
    licence = card.get("license_name") or card.get("license")
    return Listing(repository, info.sha, ", ".join(licence) if isinstance(licence, list) else licence, files)


def download_gguf(repository: str, wanted: str | None, folder: Path, progress: bool) -> Path | None:
    """The file, or its first shard. None for a checkpoint, which is to be converted instead."""
    is_convertible = wanted is None or is_model_format(wanted)
    try:
        listing = list_repository(repository)
    except BankmlError as error:
        if is_convertible:  # offline, a cache may hold the checkpoint; if not, that download says why
            return None
        raise BankmlError(f"{repository!r} is not a local path; {error}") from error
    if is_convertible and is_checkpoint(listing.files):
        return None
    paths = chosen_gguf(repository, listing.files, wanted)
    shards = [listing.remote(path, PurePosixPath(path).name) for path in paths]
    return _download_shards(shards, folder, progress) if shards else None


def _download_shards(shards: list[Remote], folder: Path, progress: bool) -> Path:
    """They wait apart until all their hashes are right."""
    with downloading_to(folder) as unfinished:
        partials = {shard.name: unfinished / f"{shard.name}.partial" for shard in shards}
        # Another process may have fetched them while this one waited.
        if inspect(folder / shards[0].name).verdict != "play":
            for shard in shards:
                download(shard, partials[shard.name], progress)
            for name, partial in partials.items():
                partial.replace(folder / name)
    return folder / shards[0].name


def download_checkpoint(repository: str, folder: Path, progress: bool) -> Path:
    """Into a folder for its commit, with links to any files that Hugging Face's own cache has already."""
    try:
        listing = list_repository(repository)
    except BankmlError as error:
        if copy := _local_copy(repository, folder):
            return copy
        raise BankmlError(f"{repository!r} is not a local path; {error}") from error
    if not is_checkpoint(listing.files):
        raise BankmlError(f"{repository} is not a checkpoint: it lacks {CONFIG}, or weights in safetensors")

    def fetch(remote: Remote, path: Path) -> None:
        if path.is_file():
            return
        path.unlink(missing_ok=True)  # a link into a cache that has been cleared since
        if isinstance(
            theirs := try_to_load_from_cache(repository, remote.name, revision=listing.commit), str
        ):
            path.symlink_to(Path(theirs).absolute())
        else:
            download(remote, partial := unfinished / f"{remote.digest}.partial", progress)
            partial.replace(path)

    into = folder / name_from(str(listing.commit))
    with downloading_to(folder) as unfinished:
        fetch_checked([listing.remote(path, path) for path in checkpoint_paths(listing.files)], into, fetch)
    return into


def fetch_checked(files: Sequence[Remote], into: Path, fetch: Callable[[Remote, Path], None]) -> None:
    """A checkpoint's settings are judged first, so that one which cannot be converted costs no gigabytes."""
    first_weights = next((remote for remote in files if remote.name.endswith(".safetensors")), None)
    for remote in files:
        if remote is first_weights:
            check_settings(into)
        (into / remote.name).parent.mkdir(parents=True, exist_ok=True)
        fetch(remote, into / remote.name)
        if remote.name == CONFIG:
            checkpoint_config(into / CONFIG)


def _local_copy(repository: str, folder: Path) -> Path | None:
    """Our newest, or else Hugging Face's. The weights come last, so a copy that has them is whole."""
    configs = sorted(folder.glob(f"*/{CONFIG}"), key=lambda path: -path.lstat().st_mtime)
    with suppress(ValueError):  # the hub's client refuses some names
        if isinstance(theirs := try_to_load_from_cache(repository, CONFIG), str):
            configs.append(Path(theirs))
    for config in configs:
        with suppress(BankmlError):
            if all(path.is_file() for path in weight_files(config.parent)):
                return config.parent
    return None
