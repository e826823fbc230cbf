"""ggml's own arithmetic on NumPy arrays: the oracle for bits. Formats are names, such as "Q4_0"."""

from ctypes import c_int, c_size_t, c_void_p

import numpy as np

from bankml.errors import BankmlError
from bankml.reference.ggml_graph import Graph, Weights
from bankml.reference.ggml_types import F32, checked_activations, checked_matrix, type_named
from bankml.reference.library import available, function, load
from bankml.reference.loading import INSTALL_COMMAND

_VEC_DOT = None, c_int, c_void_p, c_size_t, c_void_p, c_size_t, c_void_p, c_size_t, c_int


def activation_format(format: str) -> str:
    """What mul_mat turns its input into, for weights of this format."""
    type_id = load().get_type_traits_cpu(type_named(format).type_id).contents.vec_dot_type
    return str(load().get_type_traits(type_id).contents.name.decode().upper())


def quantise_activations(x: np.ndarray, format: str = "Q8_0") -> np.ndarray:
    """Blocks, uint8 (..., bytes a row), from the quantiser that mul_mat uses on this CPU."""
    if format not in ("Q8_0", "Q8_1", "Q8_K"):
        raise BankmlError(f"activations are quantised to Q8_0, Q8_1 or Q8_K, not {format!r}")
    kind, shape = type_named(format), np.shape(x)
    if not shape or shape[-1] % kind.block_weights:
        raise BankmlError(f"activations of shape {shape} are not whole blocks of {kind.block_weights}")
    values = checked_activations(x, shape[-1])
    blocks = np.zeros((*shape[:-1], shape[-1] // kind.block_weights * kind.block_bytes), np.uint8)
    from_float = load().get_type_traits_cpu(kind.type_id).contents.from_float
    from_float(values.ctypes.data, blocks.ctypes.data, values.size)
    return blocks


def quantise(values: np.ndarray, format: str, importance: np.ndarray | None) -> np.ndarray:
    """For the types that bankml cannot write. `gguf.quantise` has checked the arrays, or ggml might abort."""
    if not available():
        raise BankmlError(f"quantising to {format} needs ggml; add it with: {INSTALL_COMMAND}")
    kind, (rows, cols) = type_named(format), values.shape
    out = np.zeros((rows, cols // kind.block_weights * kind.block_bytes), np.uint8)
    weights = None if importance is None else importance.ctypes.data
    load().quantize_chunk(kind.type_id, values.ctypes.data, out.ctypes.data, 0, rows, cols, weights)
    return out


def dequantise(blocks: np.ndarray, format: str) -> np.ndarray:
    """float32 (rows, cols) from uint8 (rows, row_bytes)."""
    matrix = checked_matrix(blocks, format)
    if matrix.type.type_id == F32:
        return matrix.blocks.view(np.float32).copy()
    return matrix.dequantised(load())


def mul_mat(blocks: np.ndarray, format: str, x: np.ndarray, threads: int = 1) -> np.ndarray:
    """(tokens, rows) from (tokens, cols), or (rows,) from (cols,), with weights placed as llama.cpp would."""
    graph = Graph(Weights([(blocks, format)]), [x])
    graph.run(threads)
    return graph.output(0)[0] if np.ndim(x) == 1 else graph.output(0)


def generic_dot(blocks: np.ndarray, format: str, x: np.ndarray) -> np.ndarray:
    """Like `mul_mat`, but each row goes through ggml's portable scalar loop."""
    matrix = checked_matrix(blocks, format)
    pair = f"{matrix.type.name}_{activation_format(format)}".lower().replace("_k", "_K")
    try:
        dot = function(name := f"ggml_vec_dot_{pair}_generic", *_VEC_DOT)
    except BankmlError as error:
        raise BankmlError(f"ggml has no portable dot product of {format} ({name})") from error
    quantised = quantise_activations(checked_activations(x, matrix.cols), activation_format(format))
    out = np.empty((len(quantised), matrix.rows), np.float32)
    first_row, row_bytes = matrix.blocks.ctypes.data, matrix.blocks.shape[1]
    for activations, results in zip(quantised, out, strict=True):
        source, target = activations.ctypes.data, results.ctypes.data
        for row in range(matrix.rows):
            dot(matrix.cols, target + row * out.itemsize, 0, first_row + row * row_bytes, 0, source, 0, 1)
    return out[0] if np.ndim(x) == 1 else out
