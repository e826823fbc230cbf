"""Copies intermediate tensors out of llama.cpp through its evaluation callback."""

import ctypes
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bankml.reference.library import Tensor, load

_DTYPE_OF_TYPE_ID = {0: np.float32, 1: np.float16, 26: np.int32, 27: np.int64}


@dataclass(frozen=True)
class Node:
    name: str  # llama.cpp can use one name several times in a layer
    op: str  # such as MUL_MAT or ROPE
    values: NDArray[Any]  # in NumPy's order and at least 2-D: (tokens, width) or (tokens, heads, head size)
    sources: tuple[str, ...]  # the names of its inputs, such as a matmul's weights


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
            op, sources = load().op_desc(address).decode(), filter(None, tensor.sources)
            self.nodes.append(Node(name, op, _values(tensor), tuple(map(_name, sources))))
        except BaseException as error:  # ctypes would print it and carry on
            self._failure = error
        return self._failure is None


def _name(address: int) -> str:
    return load().get_name(address).decode(errors="replace")


def _values(tensor: Tensor) -> NDArray[Any]:
    address = ctypes.addressof(tensor)
    data = ctypes.string_at(load().get_data(address), load().nbytes(address))
    dtype = _DTYPE_OF_TYPE_ID[tensor.type]
    values = np.ndarray(tensor.lengths[::-1], dtype, data, strides=tensor.strides[::-1]).copy()
    # ggml does not record how many dimensions a tensor has.
    while values.ndim > 2 and len(values) == 1:
        values = values[0]
    return values
