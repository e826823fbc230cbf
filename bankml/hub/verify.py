"""Reads a converted file back, and holds each tensor against its source."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bankml.errors import BankmlError
from bankml.gguf.importance import Imatrix
from bankml.gguf.quants import dequantise
from bankml.gguf.reader import Tensor, open_model
from bankml.hub.convert import ggml_shape, source_originals
from bankml.hub.requantising import Original, quantise_rows
from bankml.progress import Bar


@dataclass(frozen=True)
class TensorError:
    tensor: str
    source_tensor: str
    format: str
    relative_rms: float  # the error's root mean square, over that of the source's values
    largest: float


def quantisation_errors(
    source: Path, out: Path, progress: bool = False, imatrix: Imatrix | None = None
) -> list[TensorError]:
    """Raises if a tensor of `out` is neither its source's values nor what quantising those gives."""
    written, errors = open_model(out).tensors, []
    originals = source_originals(source).values()
    for weight in Bar(originals, "checking", unit="tensor", disable=not progress):
        if weight.name not in written or ggml_shape(written[weight.name].shape) != ggml_shape(weight.shape):
            raise BankmlError(f"{out} has no tensor {weight.name!r} of shape {weight.shape}")
        errors.append(_compare(weight, written[weight.name], out, imatrix))
    return errors


def _compare(weight: Original, tensor: Tensor, out: Path, imatrix: Imatrix | None) -> TensorError:
    importance = None if tensor.format == weight.format else weight.importance(tensor.format, imatrix)
    format, row, squared_error, squared, largest = tensor.format.name, 0, 0.0, 0.0, 0.0
    for values in weight.floats():
        blocks = tensor.blocks[row : row + len(values)]
        error = dequantise(blocks, format) - values
        if error.any() and not np.array_equal(
            blocks, quantise_rows(weight, row, values, tensor.format, importance)
        ):
            raise BankmlError(
                f"tensor {tensor.name!r} of {out} does not match {weight.label!r} in the source"
            )
        squared_error += float(np.square(error, dtype=np.float64).sum())
        squared += float(np.square(values, dtype=np.float64).sum())
        largest, row = max(largest, float(np.abs(error).max(initial=0))), row + len(values)
        tensor.release()
    return TensorError(tensor.name, weight.label, format, math.sqrt(squared_error / (squared or 1)), largest)
