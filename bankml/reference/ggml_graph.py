"""Many matmuls as one ggml graph, set up as llama.cpp sets up a token: the baseline for speed."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from bankml.errors import BankmlError
from bankml.reference.ggml_types import Stack, can_multiply, checked_activations, checked_matrix
from bankml.reference.library import MAX_THREADS, load
from bankml.reference.placement import Placed, Products
from bankml.reference.threadpools import computing, threadpool
from bankml.text.checks import checked_count
from bankml_kernels.runtime.memory import aligned_zeros


@dataclass(frozen=True)
class Timing:
    seconds: float  # inside ggml_graph_compute
    node_seconds: np.ndarray


class Weights(Placed):
    def __init__(
        self, matrices: Sequence[tuple[np.ndarray, str] | tuple[np.ndarray, str, Stack | None]]
    ) -> None:
        """`matrices` holds (uint8 (rows, row_bytes), format), and for experts how they are stacked."""
        checked = [checked_matrix(*matrix) for matrix in matrices]
        for matrix in checked:
            if not can_multiply(matrix.type.name):
                raise BankmlError(f"ggml cannot multiply by a matrix of type {matrix.type.name}")
        super().__init__(load(), checked)


class Computation:
    """A graph's plan for one number of threads, with its work buffer."""

    def __init__(self, graph: int, threads: int) -> None:
        threads = checked_count("threads", threads, 1, MAX_THREADS)
        self._graph, self._plan = graph, load().graph_plan(graph, threads, threadpool(threads))
        self._work = aligned_zeros(self._plan.work_size + 1, np.uint8)  # its scratch is in cache lines
        self._plan.work_data = self._work.ctypes.data

    def run(self, callback: int | None = None, callback_data: int | None = None) -> None:
        with computing:
            self._plan.abort_callback, self._plan.abort_callback_data = callback, callback_data
            if status := load().graph_compute(self._graph, self._plan):
                raise BankmlError(f"ggml could not compute the graph (status {status})")


class Graph:
    """One product for each input. Plans, work buffers and threads are made once and kept."""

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
        self._weights, self._products = weights, Products(load(), len(inputs))
        self._shapes = [(len(x), weights.shapes[i][0]) for x, i in zip(values, indices, strict=True)]
        distinct = dict(zip(map(id, inputs), values, strict=True))
        self._nodes = [
            self._products.node(weights.tensors[i], distinct[id(given)], weights.stacks[i])
            for i, given in zip(indices, inputs, strict=True)
        ]
        self._products.allocate()
        graph = self._products.graph(self._nodes, Products.TENSORS_EACH * len(inputs))
        self._plan = cache(partial(Computation, graph))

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
        with computing:
            return self._products.read(self._nodes[node], self._shapes[node])
