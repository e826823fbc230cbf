"""ggml's quantisers, for the types that bankml has none for."""

import numpy as np

from bankml.errors import BankmlError
from bankml.reference import library
from bankml.reference.ggml_types import type_named
from bankml.reference.loading import INSTALL_COMMAND


def quantise(values: np.ndarray, format: str, importance: np.ndarray | None) -> np.ndarray:
    """`gguf.quantise` has checked the arrays, on which ggml would otherwise abort."""
    if not library.available():
        raise BankmlError(f"quantising to {format} needs ggml; add it with: {INSTALL_COMMAND}")
    kind, (rows, cols) = type_named(format), values.shape
    out = np.zeros((rows, cols // kind.block_weights * kind.block_bytes), np.uint8)
    weights = None if importance is None else importance.ctypes.data
    library.load().quantize_chunk(kind.type_id, values.ctypes.data, out.ctypes.data, 0, rows, cols, weights)
    return out
