"""Puts weights where llama.cpp would. `ggml` is the functions of any build, named without their prefix."""

import ctypes
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import POINTER, c_void_p
from itertools import count, takewhile
from types import SimpleNamespace

import numpy as np

from bankml.errors import BankmlError
from bankml.reference.ggml_types import F32, I32, Matrix, Stack
from bankml.reference.library import InitParams, Tensor, backend_function
from bankml_kernels.runtime.memory import advise_huge_pages

_PROBE_TOKENS = 512  # the batch with which llama.cpp asks a buffer type whether it can take a weight
PLAIN = "plain"
_PLACEMENT_NAMES = {"CPU": PLAIN, "CPU_REPACK": "repacked", "CPU_AARCH64": "repacked"}


class Placed:
    """ggml's copy of some matrices, each in the first of its buffer types that supports it."""

    def __init__(self, ggml: SimpleNamespace, matrices: Sequence[Matrix]) -> None:
        owned = owner(self)
        self.homes = [_buffer_type_for(ggml, matrix) for matrix in matrices]
        contexts = {h: new_context(ggml, owned, self.homes.count(h)) for h in dict.fromkeys(self.homes)}
        self.tensors = [
            _weight(ggml, contexts[home], matrix) for matrix, home in zip(matrices, self.homes, strict=True)
        ]
        self.memory = [allocate(ggml, owned, context, home) for home, context in contexts.items()]
        for tensor, matrix in zip(self.tensors, matrices, strict=True):
            ggml.backend_tensor_set(tensor, matrix.blocks.ctypes.data, 0, matrix.blocks.nbytes)
        self.stacks = [matrix.stack for matrix in matrices]
        self.shapes = [(matrix.rows, matrix.cols) for matrix in matrices]
        names = (ggml.backend_buft_name(home).decode() for home in self.homes)
        self.placements = [_PLACEMENT_NAMES.get(name, name) for name in names]


def _weight(ggml: SimpleNamespace, context: int, matrix: Matrix) -> int:
    count = matrix.stack.experts if matrix.stack else 1
    return int(ggml.new_tensor_3d(context, matrix.type.type_id, matrix.cols, matrix.rows // count, count))


class Products:
    """Makes mul_mat nodes, and mul_mat_id for experts. Those given the same array share its tensor."""

    TENSORS_EACH = 3

    def __init__(self, ggml: SimpleNamespace, context: int) -> None:
        self._ggml, self._context = ggml, context
        self._inputs: dict[object, tuple[int, np.ndarray]] = {}

    def node(self, weight: int, x: np.ndarray, stack: Stack | None) -> int:
        """Its result is (tokens, all the rows). `x` is contiguous float32 (tokens, cols)."""
        if not stack:
            return int(self._ggml.mul_mat(self._context, weight, self._input(id(x), F32, x[None])))
        copies = np.broadcast_to(x[:, None], (len(x), 1 if stack.fans_out else stack.experts, x.shape[1]))
        chosen = np.broadcast_to(np.arange(stack.experts, dtype=np.int32), (1, len(x), stack.experts))
        tensors = self._input((id(x), stack), F32, copies), self._input(chosen.shape, I32, chosen)
        return int(self._ggml.mul_mat_id(self._context, weight, *tensors))

    def fill(self) -> None:
        """Once the context has its memory."""
        for tensor, values in self._inputs.values():
            own = np.ascontiguousarray(values)
            self._ggml.backend_tensor_set(tensor, own.ctypes.data, 0, own.nbytes)

    def _input(self, key: object, type_id: int, values: np.ndarray) -> int:
        if key not in self._inputs:
            self._inputs[key] = self._ggml.new_tensor_3d(self._context, type_id, *values.shape[::-1]), values
        return self._inputs[key][0]


def owner(holder: object) -> ExitStack:
    """Frees what is pushed on it when `holder` is collected."""
    owned = ExitStack()
    weakref.finalize(holder, owned.close)
    return owned


def new_context(ggml: SimpleNamespace, owned: ExitStack, tensors: int, graph_size: int = 0) -> int:
    size = (tensors + 1) * ggml.tensor_overhead() + ggml.graph_overhead_custom(graph_size, False)
    context: int = ggml.init(InitParams(size, None, True))
    owned.callback(ggml.free, context)
    return context


def allocate(ggml: SimpleNamespace, owned: ExitStack, context: int, buffer_type: int) -> np.ndarray:
    """The buffer's bytes, which last as long as its owner."""
    buffer = ggml.backend_alloc_ctx_tensors_from_buft(context, buffer_type)
    if not buffer:
        raise BankmlError("ggml could not allocate memory for its tensors")
    owned.callback(ggml.backend_buffer_free, buffer)
    # Before the first touch, so that ggml streams from pages of the same size as ours.
    base, size = ggml.backend_buffer_get_base(buffer), ggml.backend_buffer_get_size(buffer)
    advise_huge_pages(base, size)
    return np.frombuffer((ctypes.c_uint8 * size).from_address(base), np.uint8)


def _buffer_type_for(ggml: SimpleNamespace, matrix: Matrix) -> int:
    """llama.cpp's rule: the first extra buffer type that would run a product with this weight, else plain."""
    device = ggml.backend_reg_dev_get(ggml.backend_cpu_reg(), 0)
    extras = backend_function(ggml, "ggml_backend_dev_get_extra_bufts", POINTER(c_void_p), c_void_p)(device)
    with ExitStack() as owned:
        context = new_context(ggml, owned, 1 + Products.TENSORS_EACH)
        weight, x = (
            _weight(ggml, context, matrix),
            np.broadcast_to(np.float32(0), (_PROBE_TOKENS, matrix.cols)),
        )
        product = Products(ggml, context).node(weight, x, matrix.stack)
        for buffer_type in takewhile(bool, (extras[i] for i in count())):
            empty = ggml.backend_buft_alloc_buffer(buffer_type, 0)
            owned.callback(ggml.backend_buffer_free, empty)
            ctypes.cast(weight, POINTER(Tensor)).contents.buffer = empty
            if ggml.backend_dev_supports_op(device, product):
                return int(buffer_type)
    return int(ggml.backend_cpu_buffer_type())
