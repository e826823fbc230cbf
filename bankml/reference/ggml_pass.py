"""Graphs of single ops as one graph, so that ggml pays for one launch, as it does for a token."""

from collections.abc import Sequence
from ctypes import c_int, c_void_p

import numpy as np

from bankml.errors import BankmlError
from bankml.reference.ggml_graph import _new_context, _owner
from bankml.reference.ggml_ops import _MOST_TENSORS, OpGraph
from bankml.reference.library import function, load
from bankml.reference.threadpools import computing, threadpool
from bankml_kernels.runtime.memory import aligned_zeros


class OpPass:
    """Runs each of `graphs` in turn, `repeats` times over."""

    def __init__(self, graphs: Sequence[OpGraph], repeats: int, threads: int) -> None:
        ggml, size = load(), _MOST_TENSORS * len(graphs) * repeats
        self._graphs = graphs  # they own the tensors
        self._graph = ggml.new_graph_custom(_new_context(_owner(self), 0, graph_size=size), size, False)
        for graph in graphs:
            ggml.build_forward_expand(self._graph, graph._result)
        count = function("ggml_graph_n_nodes", c_int, c_void_p)(self._graph)
        node_at = function("ggml_graph_node", c_void_p, c_void_p, c_int)
        add_node = function("ggml_graph_add_node", None, c_void_p, c_void_p)
        for node in [node_at(self._graph, place) for place in range(count)] * (repeats - 1):
            add_node(self._graph, node)
        self._plan = ggml.graph_plan(self._graph, threads, threadpool(threads))
        self._work = aligned_zeros(self._plan.work_size + 1, np.uint8)
        self._plan.work_data = self._work.ctypes.data

    def run(self) -> None:
        with computing:
            if status := load().graph_compute(self._graph, self._plan):
                raise BankmlError(f"ggml could not compute the graph (status {status})")
