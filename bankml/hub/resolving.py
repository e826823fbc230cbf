"""Resolves what `bankml pull` is given to files and hashes, before any of them is fetched."""

import hashlib
import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

from bankml.errors import BankmlError, errors_as
from bankml.gguf.formats import model_format_named
from bankml.hub.download import Remote, public_url
from bankml.hub.hf_files import checkpoint_paths, chosen_gguf, unsharded
from bankml.hub.hugging_face import list_repository
from bankml.hub.imported import name_from
from bankml.hub.sources import DEFAULT_FORMAT

_SHA256 = re.compile(r"[0-9a-f]{64}")
_PART = r"\w[\w.-]*"
# As the Hub's snippets name a model, and as a browser shows a repository, a folder or a file.
_HUB_ADDRESS = re.compile(
    rf"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/(?P<repository>{_PART}/{_PART})"
    r"(?:(?P<tag>:[^/?#]+)|/(?:blob|resolve|tree)/(?P<revision>[^/?#]+)(?P<path>/[^?#]+?)?)?/?(?:[?#].*)?",
    re.ASCII | re.IGNORECASE,
)
_OLLAMA_LAYER = "application/vnd.ollama.image."
# The user's own, and that of the service which Ollama's installer sets up on Linux.
_OLLAMA_STORES = "~/.ollama/models", "/usr/share/ollama/.ollama/models"
_MAX_MANIFEST_BYTES = 1 << 20


@dataclass(frozen=True)
class ResolvedSource:
    """GGUF `files`, a checkpoint's `files` to `convert_to` a format, or a `local` file with its hash."""

    name: str
    source: str
    revision: str | None = None
    licence: str | None = None
    files: tuple[Remote, ...] = ()
    convert_to: str | None = None
    local: tuple[Path, str] | None = None


def from_url(url: str, sha256: str | None) -> ResolvedSource:
    if not _SHA256.fullmatch(digest := (sha256 or "").strip().lower().removeprefix("sha256:")):
        raise BankmlError("a URL needs its file's sha256, as 64 hexadecimal digits")
    with errors_as("this is not a URL", ValueError):
        name = name_from(unquote(urlsplit(url).path.rpartition("/")[2]))
    return ResolvedSource(name, public_url(url), files=(Remote(f"{name}.gguf", url, digest),))


def hub_address(source: str) -> tuple[str, str | None] | None:
    """The same as OWNER/REPOSITORY[:FILE or QUANTISATION], and its revision. None for any other source."""
    if not (parts := _HUB_ADDRESS.fullmatch(source)):
        return None
    short = parts["repository"] + (parts["tag"] or unquote(parts["path"] or ""))
    return short, parts["revision"] and unquote(parts["revision"])


def from_hugging_face(source: str, revision: str | None) -> ResolvedSource:
    parts = re.fullmatch(rf"({_PART}/{_PART})(?:[:/](.+))?", source, re.ASCII)
    if not parts:
        raise BankmlError(
            f"{source!r} is not OWNER/REPOSITORY[:FILE or QUANTISATION], a URL, ollama:NAME, or a name from "
            "`bankml models catalogue`"
        )
    repository, wanted = parts.groups()
    listing = list_repository(repository, revision)
    about = listing.commit, listing.licence
    if paths := chosen_gguf(repository, listing.files, wanted):
        shards = tuple(listing.remote(path, PurePosixPath(path).name) for path in paths)
        return ResolvedSource(
            name_from(unsharded(shards[0].name)), f"{repository}:{paths[0]}", *about, shards
        )
    format = model_format_named(wanted or DEFAULT_FORMAT).name
    checkpoint = tuple(listing.remote(path, path) for path in checkpoint_paths(listing.files))
    name = name_from(f"{repository.partition('/')[2]}-{format}")
    return ResolvedSource(name, f"{repository}:{format}", *about, checkpoint, format)


def from_ollama(reference: str) -> ResolvedSource:
    parts = re.fullmatch(rf"((?:{_PART}/){{0,2}}{_PART})(?::({_PART}))?", reference, re.ASCII)
    if not parts:
        raise BankmlError(f"{reference!r} is not an Ollama model's name, such as smollm2:135m")
    place, tag = ["registry.ollama.ai", "library"][: 2 - parts[1].count("/")], parts[2] or "latest"
    store, manifest = _ollama_manifest("/".join([*place, parts[1], tag]), f"{parts[1]}:{tag}")
    try:
        content = _start_of(manifest)
        blobs: dict[str, list[str]] = {}
        for layer in json.loads(content)["layers"]:
            if not _SHA256.fullmatch(digest := layer["digest"].removeprefix("sha256:")):
                raise ValueError(f"{digest!r:.80} is not a sha256")
            blobs.setdefault(layer["mediaType"].removeprefix(_OLLAMA_LAYER), []).append(digest)
        texts = (_start_of(store / f"blobs/sha256-{digest}") for digest in blobs.get("license", ()))
        licence = "; ".join(" ".join(text.decode(errors="replace").split())[:80] for text in texts)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise BankmlError(f"cannot read Ollama's manifest {manifest}: {error}") from error
    if len(blobs.get("model", ())) != 1 or "adapter" in blobs:
        raise BankmlError(
            f"{reference} is not one GGUF file: it has the layers {', '.join(map(repr, blobs))}"
        )
    (digest,), source = blobs["model"], f"{parts[1]}:{tag}"
    name, revision = name_from(source.rpartition("/")[2]), hashlib.sha256(content).hexdigest()
    return ResolvedSource(
        name, f"ollama:{source}", revision, licence or None, local=(store / f"blobs/sha256-{digest}", digest)
    )


def _ollama_manifest(wanted: str, label: str) -> tuple[Path, Path]:
    """The first store that has the model, and its manifest there."""
    places = [named] if (named := os.environ.get("OLLAMA_MODELS")) else _OLLAMA_STORES
    stores = [Path(place).expanduser().absolute() for place in places]
    for store in stores:
        with suppress(PermissionError):
            for path in store.glob("manifests/*/*/*/*"):
                if "/".join(path.parts[-4:]).lower() == wanted.lower():
                    return store, path
    raise BankmlError(
        f"there is no {label} that you may read in {' or '.join(map(str, stores))}; "
        "OLLAMA_MODELS names another store"
    )


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_MAX_MANIFEST_BYTES)
