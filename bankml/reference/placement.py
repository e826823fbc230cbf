"""Puts weights where llama.cpp would. `ggml` is the functions of any build, named without their prefix."""

import ctypes
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import POINTER, c_int64, c_void_p
from itertools import count, takewhile
from types import SimpleNamespace

import numpy as np

from bankml.errors import BankmlError
from bankml.reference.ggml_types import TYPE_IDS, Matrix, Stack
from bankml.reference.library import InitParams, Tensor, backend_function
from bankml_kernels.runtime.memory import advise_huge_pages

_PROBE_TOKENS = 512  # the batch with which llama.cpp asks a buffer type whether it can take a weight
PLAIN = "plain"
_PLACEMENT_NAMES = {"CPU": PLAIN, "CPU_REPACK": "repacked", "CPU_AARCH64": "repacked"}


class Context:
    """Some tensors, with their memory and their graphs. All are freed when this object is collected."""

    def __init__(self, ggml: SimpleNamespace, tensors: int) -> None:
        self.ggml, self.owned = ggml, ExitStack()
        weakref.finalize(self, self.owned.close)
        self.address = self._init(tensors, 0)
        self._values: dict[int, np.ndarray] = {}  # by tensor, until it has memory

    def input(self, values: np.ndarray, dtype: str = "float32") -> int:
        return self._tensor(TYPE_IDS[dtype], values.shape, np.asarray(values, dtype))

    def matrix(self, matrix: Matrix) -> int:
        count = matrix.stack.experts if matrix.stack else 1
        return self._tensor(matrix.type.type_id, (count, matrix.rows // count, matrix.cols), matrix.blocks)

    def allocate(self, buffer_type: int | None = None, nan: bool = False) -> np.ndarray:
        """Copies the values into a new buffer, and gives its bytes. With `nan`, results start as NaN."""
        ggml, buffer_type = self.ggml, buffer_type or self.ggml.backend_cpu_buffer_type()
        buffer = ggml.backend_alloc_ctx_tensors_from_buft(self.address, buffer_type)
        if not buffer:
            raise BankmlError("ggml could not allocate memory for its tensors")
        self.owned.callback(ggml.backend_buffer_free, buffer)
        # Before the first touch, so that ggml streams from pages of the same size as ours.
        base, size = ggml.backend_buffer_get_base(buffer), ggml.backend_buffer_get_size(buffer)
        advise_huge_pages(base, size)
        if nan:
            ctypes.memset(base, 0xFF, size)
        for tensor in list(self._values):
            values = np.ascontiguousarray(self._values.pop(tensor))
            ggml.backend_tensor_set(tensor, values.ctypes.data, 0, values.nbytes)
        return np.frombuffer((ctypes.c_uint8 * size).from_address(base), np.uint8)

    def graph(self, results: Sequence[int], size: int) -> int:
        """It has room for `size` tensors."""
        graph: int = self.ggml.new_graph_custom(self._init(0, size), size, False)
        for result in results:
            self.ggml.build_forward_expand(graph, result)
        return graph

    def read(self, tensor: int, shape: tuple[int, ...]) -> np.ndarray:
        out = np.empty(shape, np.float32)
        self.ggml.backend_tensor_get(tensor, out.ctypes.data, 0, out.nbytes)
        return out

    def _init(self, tensors: int, nodes: int) -> int:
        size = (tensors + 1) * self.ggml.tensor_overhead() + self.ggml.graph_overhead_custom(nodes, False)
        context: int = self.ggml.init(InitParams(size, None, True))
        self.owned.callback(self.ggml.free, context)
        return context

    def _tensor(self, type_id: int, shape: tuple[int, ...], values: np.ndarray) -> int:
        lengths = (c_int64 * len(shape))(*reversed(shape))
        tensor: int = self.ggml.new_tensor(self.address, type_id, len(shape), lengths)
        self._values[tensor] = values
        return tensor


class Placed:
    """ggml's copy of some matrices, each in the first of its buffer types that supports it."""

    def __init__(self, ggml: SimpleNamespace, matrices: Sequence[Matrix]) -> None:
        self.homes = [_buffer_type_for(ggml, matrix) for matrix in matrices]
        self._contexts = {home: Context(ggml, self.homes.count(home)) for home in dict.fromkeys(self.homes)}
        self.tensors = [self._contexts[home].matrix(m) for m, home in zip(matrices, self.homes, strict=True)]
        self.memory = [context.allocate(home) for home, context in self._contexts.items()]
        self.stacks = [matrix.stack for matrix in matrices]
        self.shapes = [(matrix.rows, matrix.cols) for matrix in matrices]
        names = (ggml.backend_buft_name(home).decode() for home in self.homes)
        self.placements = [_PLACEMENT_NAMES.get(name, name) for name in names]


class Products(Context):
    """Makes mul_mat nodes, and mul_mat_id for experts. Those given the same array share its tensor."""

    TENSORS_EACH = 4  # with the weight

    def __init__(self, ggml: SimpleNamespace, count: int) -> None:
        super().__init__(ggml, self.TENSORS_EACH * count)
        self._inputs: dict[object, int] = {}

    def node(self, weight: int, x: np.ndarray, stack: Stack | None) -> int:
        """Its result is (tokens, all the rows). `x` is contiguous float32 (tokens, cols)."""
        if not stack:
            return int(self.ggml.mul_mat(self.address, weight, self._shared(id(x), x)))
        copies = np.broadcast_to(x[:, None], (len(x), 1 if stack.fans_out else stack.experts, x.shape[1]))
        chosen = np.broadcast_to(np.arange(stack.experts, dtype=np.int32), (len(x), stack.experts))
        tensors = self._shared((id(x), stack), copies), self._shared(chosen.shape, chosen)
        return int(self.ggml.mul_mat_id(self.address, weight, *tensors))

    def _shared(self, key: object, values: np.ndarray) -> int:
        if key not in self._inputs:
            self._inputs[key] = self.input(values, values.dtype.name)
        return self._inputs[key]


def _buffer_type_for(ggml: SimpleNamespace, matrix: Matrix) -> int:
    """llama.cpp's rule: the first extra buffer type that would run a product with this weight, else plain."""
    device = ggml.backend_reg_dev_get(ggml.backend_cpu_reg(), 0)
    extras = backend_function(ggml, "ggml_backend_dev_get_extra_bufts", POINTER(c_void_p), c_void_p)(device)
    probe, x = Products(ggml, 1), np.broadcast_to(np.float32(0), (_PROBE_TOKENS, matrix.cols))
    weight = probe.matrix(matrix)
    product = probe.node(weight, x, matrix.stack)
    for buffer_type in takewhile(bool, (extras[i] for i in count())):
        empty = ggml.backend_buft_alloc_buffer(buffer_type, 0)
        probe.owned.callback(ggml.backend_buffer_free, empty)
        Tensor.from_address(weight).buffer = empty
        if ggml.backend_dev_supports_op(device, product):
            return int(buffer_type)
    return int(ggml.backend_cpu_buffer_type())
