"""Runs one op's kernel on arrays."""

import numpy as np

from bankml.conformance.ops.calls import OpCall, Place
from bankml.conformance.ops.spec import normal
from bankml_kernels.ops import OpKernel
from bankml_kernels.runtime.program import Program


def result_of(call: OpCall, kernel: OpKernel, threads: int = 2, place: Place = np.copy) -> np.ndarray:
    bound = call.bind(kernel, place, threads)
    Program(bound.steps).run(threads)
    return bound.outputs[0]


def beside_ggml(call: OpCall, kernel: OpKernel, threads: int) -> tuple[np.ndarray, np.ndarray]:
    graph = call.ggml_graph()
    assert graph
    return result_of(call, kernel, threads), graph.evaluate(threads)


def attention_inputs(
    tokens: int, cells: int, heads: int, kv_heads: int, head_size: int, scale: float = 1.5
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Queries for the last `tokens` cells, and keys and values for all of them."""
    kv_shape = cells, kv_heads, head_size
    return normal(cells, tokens, heads, head_size, scale=scale), normal(1, *kv_shape), normal(2, *kv_shape)
