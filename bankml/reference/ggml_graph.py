"""Many matmuls as one ggml graph, set up as llama.cpp sets up a token: the baseline for speed."""

import ctypes
import time
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import POINTER, c_void_p
from dataclasses import dataclass
from functools import cache, partial
from itertools import count, takewhile

import numpy as np

from bankml.errors import BankmlError
from bankml.reference.ggml_types import F32, Matrix, can_multiply, checked_activations, checked_matrix
from bankml.reference.library import MAX_THREADS, InitParams, Tensor, backend_function, load
from bankml.reference.threadpools import computing, threadpool
from bankml_kernels.runtime.memory import advise_huge_pages, aligned_zeros

_PROBE_TOKENS = 512  # the batch with which llama.cpp asks a buffer type whether it can take a weight
_PLACEMENT_NAMES = {"CPU": "plain", "CPU_REPACK": "repacked"}


@dataclass(frozen=True)
class Timing:
    seconds: float  # inside ggml_graph_compute
    node_seconds: np.ndarray


class Weights:
    """ggml's copy of some matrices, each in the first of its buffer types that supports it."""

    def __init__(self, matrices: Sequence[tuple[np.ndarray, str]]) -> None:
        """`matrices` holds (uint8 (rows, row_bytes), format) pairs."""
        checked = [checked_matrix(blocks, format) for blocks, format in matrices]
        for matrix in checked:
            if not can_multiply(matrix.type.name):
                raise BankmlError(f"ggml cannot multiply by a matrix of type {matrix.type.name}")
        ggml, owned = load(), _owner(self)
        homes = [_buffer_type_for(matrix) for matrix in checked]
        contexts = {home: _new_context(owned, homes.count(home)) for home in dict.fromkeys(homes)}
        self.tensors = [
            ggml.new_tensor_2d(contexts[home], matrix.type.type_id, matrix.cols, matrix.rows)
            for matrix, home in zip(checked, homes, strict=True)
        ]
        self.memory = [_allocate(owned, context, home) for home, context in contexts.items()]
        for tensor, matrix in zip(self.tensors, checked, strict=True):
            ggml.backend_tensor_set(tensor, matrix.blocks.ctypes.data, 0, matrix.blocks.nbytes)
        self.shapes = [(matrix.rows, matrix.cols) for matrix in checked]
        names = (ggml.backend_buft_name(home).decode() for home in homes)
        self.placements = [_PLACEMENT_NAMES.get(name, name) for name in names]


class Computation:
    """A graph's plan for one number of threads, with its work buffer."""

    def __init__(self, graph: int, threads: int) -> None:
        if not isinstance(threads, int | np.integer) or not 1 <= threads <= MAX_THREADS:
            raise BankmlError(f"ggml takes 1 to {MAX_THREADS} threads, not {threads!r}")
        self._graph, self._plan = graph, load().graph_plan(graph, threads, threadpool(threads))
        self._work = aligned_zeros(self._plan.work_size + 1, np.uint8)  # its scratch is in cache lines
        self._plan.work_data = self._work.ctypes.data

    def run(self, callback: int | None = None, callback_data: int | None = None) -> None:
        with computing:
            self._plan.abort_callback, self._plan.abort_callback_data = callback, callback_data
            if status := load().graph_compute(self._graph, self._plan):
                raise BankmlError(f"ggml could not compute the graph (status {status})")


class Graph:
    """One mul_mat node for each input. Plans, work buffers and threads are made once and kept."""

    def __init__(
        self, weights: Weights, inputs: Sequence[np.ndarray], indices: Sequence[int] | None = None
    ) -> None:
        """Node `i` multiplies `inputs[i]`, (tokens, cols), by matrix `indices[i]` (by default, matrix `i`).

        Nodes that are given the same array share one input tensor, as Q, K and V do.
        """
        inputs = list(inputs)
        indices = range(len(weights.tensors)) if indices is None else indices
        if not inputs or len(inputs) != len(indices):
            raise BankmlError(f"{len(indices)} matrices need as many inputs, not {len(inputs)}")
        values = [checked_activations(x, weights.shapes[i][1]) for x, i in zip(inputs, indices, strict=True)]
        ggml = load()
        self._weights, owned = weights, _owner(self)
        self._shapes = [(len(x), weights.shapes[i][0]) for x, i in zip(values, indices, strict=True)]
        context = _new_context(owned, 2 * len(inputs), graph_size=3 * len(inputs))
        distinct = {id(given): x for given, x in zip(inputs, values, strict=True)}
        sources = {key: ggml.new_tensor_2d(context, F32, x.shape[1], len(x)) for key, x in distinct.items()}
        self._nodes = [
            ggml.mul_mat(context, weights.tensors[i], sources[id(given)])
            for i, given in zip(indices, inputs, strict=True)
        ]
        self._graph = ggml.new_graph_custom(context, 3 * len(inputs), False)
        for node in self._nodes:
            ggml.build_forward_expand(self._graph, node)
        _allocate(owned, context, ggml.backend_cpu_buffer_type())
        for key, x in distinct.items():
            ggml.backend_tensor_set(sources[key], x.ctypes.data, 0, x.nbytes)
        self._plan = cache(partial(Computation, self._graph))

    def run(self, threads: int) -> None:
        self._plan(threads).run()

    def run_timed(self, threads: int) -> Timing:
        """Runs the same graph, and times it as a whole and node by node.

        ggml's first thread polls an abort callback after each node. Ours only reads the clock, so the graph
        gains no node, barrier or launch. A wait for the other threads counts toward the following node.
        """
        from bankml.reference.ggml_native import CLOCK, stamp_callback

        stamps = np.zeros((1 + len(self._nodes), 2), np.int64)  # a count, then a timespec for each node
        with computing:
            plan, callback, data = self._plan(threads), stamp_callback().address, stamps.ctypes.data
            start_ns = time.clock_gettime_ns(CLOCK)
            plan.run(callback, data)
            end_ns = time.clock_gettime_ns(CLOCK)
        node_ns = np.diff(stamps[1:, 0] * 10**9 + stamps[1:, 1], prepend=start_ns)
        return Timing((end_ns - start_ns) * 1e-9, node_ns * 1e-9)

    def output(self, node: int) -> np.ndarray:
        """A copy of a node's latest result, float32 (tokens, rows)."""
        out = np.empty(self._shapes[node], np.float32)
        with computing:
            load().backend_tensor_get(self._nodes[node], out.ctypes.data, 0, out.nbytes)
        return out


def _owner(holder: object) -> ExitStack:
    """Frees what is pushed on it when `holder` is collected."""
    owned = ExitStack()
    weakref.finalize(holder, owned.close)
    return owned


def _new_context(owned: ExitStack, tensors: int, graph_size: int = 0) -> int:
    ggml = load()
    size = (tensors + 1) * ggml.tensor_overhead() + ggml.graph_overhead_custom(graph_size, False)
    context: int = ggml.init(InitParams(size, None, True))
    owned.callback(ggml.free, context)
    return context


def _allocate(owned: ExitStack, context: int, buffer_type: int) -> np.ndarray:
    """The buffer's bytes, which last as long as its owner."""
    ggml = load()
    buffer = ggml.backend_alloc_ctx_tensors_from_buft(context, buffer_type)
    if not buffer:
        raise BankmlError("ggml could not allocate memory for its tensors")
    owned.callback(ggml.backend_buffer_free, buffer)
    # Before the first touch, so that ggml streams from pages of the same size as ours.
    base, size = ggml.backend_buffer_get_base(buffer), ggml.backend_buffer_get_size(buffer)
    advise_huge_pages(base, size)
    return np.frombuffer((ctypes.c_uint8 * size).from_address(base), np.uint8)


@cache
def _device_and_extra_buffer_types() -> tuple[int, list[int]]:
    ggml = load()
    device = ggml.backend_reg_dev_get(ggml.backend_cpu_reg(), 0)
    extras = backend_function("ggml_backend_dev_get_extra_bufts", POINTER(c_void_p), c_void_p)(device)
    return device, list(takewhile(bool, (extras[i] for i in count())))


def _buffer_type_for(matrix: Matrix) -> int:
    """llama.cpp's rule: the first extra buffer type that would run a product with this weight, else plain."""
    ggml = load()
    device, extras = _device_and_extra_buffer_types()
    with ExitStack() as owned:
        context = _new_context(owned, 3)
        weight = ggml.new_tensor_2d(context, matrix.type.type_id, matrix.cols, matrix.rows)
        product = ggml.mul_mat(context, weight, ggml.new_tensor_2d(context, F32, matrix.cols, _PROBE_TOKENS))
        for buffer_type in extras:
            empty = ggml.backend_buft_alloc_buffer(buffer_type, 0)
            owned.callback(ggml.backend_buffer_free, empty)
            ctypes.cast(weight, POINTER(Tensor)).contents.buffer = empty
            if ggml.backend_dev_supports_op(device, product):
                return buffer_type
    return int(ggml.backend_cpu_buffer_type())
