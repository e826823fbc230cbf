"""Models in: read, guard, write, convert and synthesise GGUF files."""

from bankml.gguf.formats import Format, format_named
from bankml.gguf.guard import Inspection, inspect
from bankml.gguf.quants import can_dequantise, dequantise, quantise
from bankml.gguf.reader import ModelFile, Tensor, open_model, read_metadata
from bankml.gguf.sources import resolve_source

__all__ = [
    "Format",
    "Inspection",
    "ModelFile",
    "Tensor",
    "can_dequantise",
    "dequantise",
    "format_named",
    "inspect",
    "open_model",
    "quantise",
    "read_metadata",
    "resolve_source",
]
