"""The GGUF file format: reading, guarding and writing."""

from bankml.gguf.formats import Format, format_named
from bankml.gguf.guard import Inspection, inspect
from bankml.gguf.quants import can_dequantise, dequantise, quantise
from bankml.gguf.reader import ModelFile, Tensor, open_model, read_metadata
from bankml.lazy import exports

# A public path for users. bankml's own code imports it from its home, which is a layer above.
__getattr__ = exports(__name__, {"resolve_source": "bankml.hub.sources"})[1]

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
