"""Which files a conversion may replace."""

from pathlib import Path

import numpy as np

from bankml.gguf import ModelFile, Tensor, dequantise, open_model, quantise
from bankml.gguf.authorship import STAMPS, is_ours, is_remembered
from bankml.gguf.formats import FILE_TYPES
from bankml.hub.imported import own_files
from bankml.outputs import Kind


def converted_kind(source: Path) -> Kind:
    """What a conversion of `source` may replace."""

    def recognises(path: Path) -> bool:
        if (real := path.resolve()) in own_files(real.parent):  # its record holds its hash
            return False
        model = open_model(path)
        if len(model.paths) > 1:
            return False
        if is_ours(list(model.metadata)) or is_remembered(path):
            return True
        return _is_made_from(model, open_model(source))

    return Kind("converted model", recognises)


def _is_made_from(model: ModelFile, source: ModelFile) -> bool:
    """bankml 0.1.0 left no mark, but its keys and weights are just what converting the source gives."""
    keys = {key: value for key, value in source.metadata.items() if not key.startswith("split.")}
    keys |= {"general.name": keys.get("general.name", source.name)}
    keys |= {stamp: model.metadata.get(stamp) for stamp in STAMPS}
    return (
        list(keys.items()) == list(model.metadata.items())
        and list(source.tensors) == list(model.tensors)
        and all(_starts_alike(tensor, source.tensors[name]) for name, tensor in model.tensors.items())
    )


def _starts_alike(tensor: Tensor, source: Tensor) -> bool:
    row = source.blocks[:1]
    if tensor.format != source.format:
        if tensor.format.name not in FILE_TYPES:  # all that it could write
            return False
        row = quantise(dequantise(row, source.format.name), tensor.format.name)
    return tensor.shape == source.shape and np.array_equal(tensor.blocks[:1], row)
