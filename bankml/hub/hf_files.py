"""Which files of a checkpoint or of a repository make up a model."""

import fnmatch
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from bankml.errors import BankmlError
from bankml.hub.hf_config import read_json

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
ROTATIONS = "hadamard_packing.json"  # lists the weights that are stored rotated
# All that a conversion reads but the weights. They are small, and nearly every refusal follows from them.
SETTINGS_FILES = [
    CONFIG,
    INDEX,
    ROTATIONS,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
]
_WEIGHT_PATTERNS = WEIGHTS, "model*-of-*.safetensors", "model*.safetensors", "*.safetensors"
_SHARD = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_SHOWN_FILES = 30


def weight_files(folder: Path) -> list[Path]:
    """As in transformers, the whole file wins over shards."""
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if not (index := folder / INDEX).exists():
        raise BankmlError(f"{folder} has neither {WEIGHTS} nor {INDEX}; only safetensors are read")
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(
        isinstance(name, str) and Path(name).name == name for name in weight_map.values()
    ):
        raise BankmlError(f"{index}: weight_map must map tensors to the names of files beside it")
    return [folder / name for name in sorted({*weight_map.values()})]


def files_read(folder: Path) -> list[Path]:
    """Those that a conversion depends on."""
    settings = [path for pattern in SETTINGS_FILES for path in sorted(folder.glob(pattern))]
    return [path for path in settings + weight_files(folder) if path.is_file()]


def is_checkpoint(paths: Collection[str]) -> bool:
    return CONFIG in paths and (WEIGHTS in paths or INDEX in paths)


def checkpoint_paths(paths: Collection[str]) -> list[str]:
    """Of a repository's listing: the config, the other settings, and then one copy of the weights."""
    beside_config = sorted(path for path in paths if "/" not in path)
    copies = (fnmatch.filter(beside_config, pattern) for pattern in _WEIGHT_PATTERNS)
    settings = [path for pattern in SETTINGS_FILES for path in fnmatch.filter(sorted(paths), pattern)]
    return settings + next((copy for copy in copies if copy), [])


def unsharded(path: str) -> str:
    return _SHARD.sub("", path)


def chosen_gguf(repository: str, paths: Collection[str], wanted: str | None) -> list[str]:
    """One file, or its shards in order. Empty if the checkpoint is to be converted instead."""
    models: dict[str, list[str]] = {}
    for path in sorted(paths):
        if path.lower().endswith(".gguf") and "mmproj" not in path.lower():
            models.setdefault(unsharded(path), []).append(path)
    plain = unsharded(wanted or "").lower()
    word = re.compile(rf"(?<![a-z0-9]){re.escape(plain)}(?![a-z0-9_])" if plain else "")
    found = [name for name in models if name.lower() == plain] or [
        name for name in models if word.search(name.lower())
    ]
    if len(found) == 1:
        return _one_copy(repository, models[found[0]], wanted or "")
    if not found and is_checkpoint(paths) and not plain.endswith(".gguf"):
        return []
    listed = ", ".join(map(repr, (found or list(models))[:_SHOWN_FILES])) or "none"
    problem = "several GGUF files" if found else "no GGUF file, and no checkpoint in safetensors,"
    raise BankmlError(f"{repository} has {problem} for {wanted or 'this'!r}; its choices are: {listed}")


def _one_copy(repository: str, paths: Iterable[str], wanted: str) -> list[str]:
    """A model may be there both whole and in shards. The one that is named wins, or else the fewest files."""
    copies: dict[int, list[str]] = {}
    for path in paths:
        copies.setdefault(_shard_count(path), []).append(path)
    whole = sorted(count for count, copy in copies.items() if len(copy) == max(count, 1))
    if not whole:
        count, copy = min(copies.items())
        raise BankmlError(f"{repository} has {len(copy)} of the {count} shards of {unsharded(copy[0])!r}")
    return copies[named if (named := _shard_count(wanted)) in whole else whole[0]]


def _shard_count(path: str) -> int:
    """Zero for a whole file."""
    return int(shard[1]) if (shard := _SHARD.search(path)) else 0
