"""How to tell that bankml wrote a GGUF file."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from bankml.files import cache_folder

_MARK = "bankml.converted"
STAMPS = "general.file_type", "general.quantization_version"


def marked(metadata: Mapping[str, Any]) -> Mapping[str, Any]:
    """A model that keeps another program's keys gets a mark. Any other keeps its bytes, and so its hash."""
    if STAMPS[0] not in metadata or _has_our_order(list(metadata)):
        return metadata
    return {key: value for key, value in metadata.items() if key != _MARK} | {_MARK: True}


def is_ours(keys: list[str]) -> bool:
    """llama.cpp's tools copy the mark too, and add their own keys after it."""
    return keys[-1:] == [_MARK] or _has_our_order(keys)


def remember(path: Path) -> None:
    """A named mixture has llama-quantize's very bytes, so only a note of its hash can tell it for ours."""
    with suppress(OSError):  # without the note, the file is just never replaced
        (note := _note_of(path)).parent.mkdir(parents=True, exist_ok=True)
        note.touch()


def is_remembered(path: Path) -> bool:
    return _note_of(path).exists()


def _note_of(path: Path) -> Path:
    with path.open("rb") as file:
        return cache_folder() / "written" / hashlib.file_digest(file, "sha256").hexdigest()


def _has_our_order(keys: list[str]) -> bool:
    """llama.cpp's converter names the model before its sizes, and its quantiser swaps the two stamps."""
    return (
        keys[:2] == ["general.architecture", "general.type"]
        and any(key.endswith(".block_count") for key in keys[2:3])
        and STAMPS in pairwise(keys)
    )
