"""Models in: read, guard, write, convert and synthesise GGUF files."""

from bankml.gguf.formats import Format, format_named
from bankml.gguf.quants import can_dequantise, dequantise, quantise

__all__ = ["Format", "can_dequantise", "dequantise", "format_named", "quantise"]
