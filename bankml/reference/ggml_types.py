"""ggml's tensor types, and the checks that keep bad input away from its assertions, which abort."""

from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from bankml.errors import BankmlError
from bankml.reference.library import GgmlType, load

TYPE_IDS = {"float32": 0, "float16": 1, "int32": 26}
F32 = TYPE_IDS["float32"]


class Stack(NamedTuple):
    """A matrix's rows are those of so many experts, and every token uses them all."""

    experts: int
    fans_out: bool  # they take one input. Otherwise each has a copy of its own.


@dataclass(frozen=True)
class Matrix:
    """Blocks that have passed the checks."""

    blocks: np.ndarray  # uint8 (rows, row_bytes), contiguous
    type: GgmlType
    stack: Stack | None = None

    @property
    def rows(self) -> int:
        return int(self.blocks.shape[0])

    @property
    def cols(self) -> int:
        return int(self.blocks.shape[1]) // self.type.block_bytes * self.type.block_weights

    def dequantised(self, ggml: SimpleNamespace) -> np.ndarray:
        """float32 (rows, cols), by the functions of any build."""
        if not (to_float := ggml.get_type_traits(self.type.type_id).contents.to_float):
            raise BankmlError(f"ggml cannot dequantise {self.type.name}, as it has no to_float")
        values = np.empty((self.rows, self.cols), np.float32)
        to_float(self.blocks.ctypes.data, values.ctypes.data, values.size)
        return values


@cache
def type_named(format: str) -> GgmlType:
    from bankml.gguf.formats import LAST_GGML_TYPE  # it loads Numba, which a build's process does without

    for type_id in range(LAST_GGML_TYPE + 1):
        traits = load().get_type_traits(type_id).contents
        if traits.block_weights and traits.name and traits.name.decode().upper() == format.upper():
            return GgmlType(format.upper(), type_id, traits.block_weights, traits.block_bytes)
    raise BankmlError(f"ggml has no tensor type named {format!r}")


def can_multiply(format: str) -> bool:
    return bool(load().get_type_traits_cpu(type_named(format).type_id).contents.vec_dot)


def checked_matrix(blocks: np.ndarray, format: str, stack: Stack | None = None) -> Matrix:
    type_ = type_named(format)
    if not isinstance(blocks, np.ndarray) or blocks.dtype != np.uint8 or blocks.ndim != 2 or not blocks.size:
        raise BankmlError("blocks must be a non-empty uint8 array of shape (rows, bytes a row)")
    if blocks.shape[1] % type_.block_bytes:
        raise BankmlError(
            f"a row of {blocks.shape[1]} bytes is not whole {type_.name} blocks of {type_.block_bytes} bytes"
        )
    return Matrix(np.ascontiguousarray(blocks), type_, stack)


def checked_activations(x: np.ndarray, cols: int) -> np.ndarray:
    """`x` as contiguous float32 (tokens, cols)."""
    x = np.asarray(x)
    if x.dtype.kind not in "fiu" or x.ndim not in (1, 2) or x.shape[-1] != cols or not x.size:
        raise BankmlError(f"activations must be numbers of shape (tokens, {cols}), not {x.dtype} {x.shape}")
    return np.ascontiguousarray(x, np.float32).reshape(-1, cols)
