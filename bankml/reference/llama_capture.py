"""Copies intermediate tensors out of llama.cpp through its evaluation callback."""

import ctypes
from ctypes import c_char_p, c_size_t, c_void_p
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bankml.reference.library import Tensor, function

_DTYPE_OF_TYPE_ID = {0: np.float32, 1: np.float16, 26: np.int32, 27: np.int64}


@dataclass(frozen=True)
class Node:
    name: str  # llama.cpp can use one name several times in a layer
    op: str  # such as MUL_MAT or ROPE
    values: NDArray[Any]  # in NumPy's order and at least 2-D: (tokens, width) or (tokens, heads, head size)
    sources: tuple[str, ...]  # the names of its inputs, such as a matmul's weights


@cache
def _ggml(name: str, result: Any) -> Any:
    return function(f"ggml_{name}", result, c_void_p)


class Recorder:
    """The callback. llama.cpp asks whether each node is wanted, and calls again once it is computed."""

    def __init__(self, patterns: list[str]) -> None:
        self.patterns = patterns
        self.clear()

    def clear(self) -> None:
        self.nodes: list[Node] = []
        self._failure: BaseException | None = None

    def raise_any_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def __call__(self, address: int, asking: bool, _: int) -> bool:
        try:
            name, tensor = _name(address), Tensor.from_address(address)
            if asking:
                return tensor.type in _DTYPE_OF_TYPE_ID and any(fnmatchcase(name, p) for p in self.patterns)
            op, sources = _ggml("op_desc", c_char_p)(address).decode(), filter(None, tensor.sources)
            self.nodes.append(Node(name, op, _values(tensor), tuple(map(_name, sources))))
        except BaseException as error:  # ctypes would print it and carry on
            self._failure = error
        return self._failure is None


def _name(address: int) -> str:
    return _ggml("get_name", c_char_p)(address).decode(errors="replace")


def _values(tensor: Tensor) -> NDArray[Any]:
    address = ctypes.addressof(tensor)
    data = ctypes.string_at(_ggml("get_data", c_void_p)(address), _ggml("nbytes", c_size_t)(address))
    dtype = _DTYPE_OF_TYPE_ID[tensor.type]
    values = np.ndarray(tensor.lengths[::-1], dtype, data, strides=tensor.strides[::-1]).copy()
    # ggml does not record how many dimensions a tensor has.
    while values.ndim > 2 and len(values) == 1:
        values = values[0]
    return values
