"""How to tell that bankml wrote a GGUF file."""

from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from bankml.errors import BankmlError
from bankml.gguf.imported import own_files
from bankml.gguf.quants import dequantise, quantise
from bankml.gguf.reader import ModelFile, Tensor, open_model
from bankml.outputs import Kind

MARK = "bankml.converted"
_STAMPS = "general.file_type", "general.quantization_version"


def marked(metadata: Mapping[str, Any]) -> Mapping[str, Any]:
    """A model that keeps another program's keys gets a mark. Any other keeps its bytes, and so its hash."""
    if _STAMPS[0] not in metadata or _has_our_order(list(metadata)):
        return metadata
    return {key: value for key, value in metadata.items() if key != MARK} | {MARK: True}


def converted_kind(source: Path) -> Kind:
    """What a conversion of `source` may replace."""

    def recognises(path: Path) -> bool:
        if (real := path.resolve()) in own_files(real.parent):  # its record holds its hash
            return False
        try:
            model = open_model(path)
            if len(model.paths) > 1:
                return False
            keys = list(
                model.metadata
            )  # llama.cpp's tools copy the mark too, and add their own keys after it
            return keys[-1:] == [MARK] or _has_our_order(keys) or _is_made_from(model, open_model(source))
        except BankmlError:
            return False

    return Kind("converted model", recognises)


def _has_our_order(keys: list[str]) -> bool:
    """llama.cpp's converter names the model before its sizes, and its quantiser swaps the two stamps."""
    return (
        keys[:2] == ["general.architecture", "general.type"]
        and any(key.endswith(".block_count") for key in keys[2:3])
        and _STAMPS in pairwise(keys)
    )


def _is_made_from(model: ModelFile, source: ModelFile) -> bool:
    """bankml 0.1.0 left no mark, but its keys and weights are just what converting the source gives."""
    keys = {key: value for key, value in source.metadata.items() if not key.startswith("split.")}
    keys |= {"general.name": keys.get("general.name", source.name)}
    keys |= {stamp: model.metadata.get(stamp) for stamp in _STAMPS}
    return (
        list(keys.items()) == list(model.metadata.items())
        and list(source.tensors) == list(model.tensors)
        and all(_starts_alike(tensor, source.tensors[name]) for name, tensor in model.tensors.items())
    )


def _starts_alike(tensor: Tensor, source: Tensor) -> bool:
    row = source.blocks[:1]
    if tensor.format != source.format:
        row = quantise(dequantise(row, source.format.name), tensor.format.name)
    return tensor.shape == source.shape and np.array_equal(tensor.blocks[:1], row)
