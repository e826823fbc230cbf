"""How to tell that bankml wrote a GGUF file."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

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


def _has_our_order(keys: list[str]) -> bool:
    """llama.cpp's converter names the model before its sizes, and its quantiser swaps the two stamps."""
    return (
        keys[:2] == ["general.architecture", "general.type"]
        and any(key.endswith(".block_count") for key in keys[2:3])
        and STAMPS in pairwise(keys)
    )
