"""Runs one op's kernel on arrays."""

import numpy as np

from bankml.conformance.ops.calls import OpCall
from bankml_kernels import ops
from bankml_kernels.ops import OpKernel
from bankml_kernels.runtime.program import Program

_SPARE_CELLS = 70  # more than a tile


def normal(seed: int, *shape: int, scale: float = 1.0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(scale)


def result_of(call: OpCall, kernel: OpKernel, threads: int = 2) -> np.ndarray:
    bound = call.bind(kernel, np.copy, threads)
    Program(bound.steps).run(threads)
    return bound.outputs[0]


def convolution(
    kernel: OpKernel, bcx: np.ndarray, taps: np.ndarray, history: np.ndarray, threads: int = 2
) -> np.ndarray:
    """Moves `history` on, past these tokens."""
    out = np.full((len(bcx), taps.shape[1]), np.nan, np.float32)
    Program(ops.convolution_steps(kernel, bcx, taps, history, out)).run(threads)
    return out


def attention_inputs(
    tokens: int, cells: int, heads: int, kv_heads: int, head_size: int, scale: float = 1.5
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Queries for the last `tokens` cells, and keys and values for all of them."""
    kv_shape = cells, kv_heads, head_size
    return normal(cells, tokens, heads, head_size, scale=scale), normal(1, *kv_shape), normal(2, *kv_shape)


def attention(kernel: OpKernel, q: np.ndarray, k: np.ndarray, v: np.ndarray, threads: int = 2) -> np.ndarray:
    """On a cache that was rewound, and whose stale cells are all NaN."""
    past, cache = len(k) - len(q), ops.kv_cache(k.shape[1], k.shape[2], len(k) + _SPARE_CELLS)
    stale = np.full((len(k) + _SPARE_CELLS, *k.shape[1:]), np.nan, np.float32)
    for keys, values in (stale, stale), (k[: past or 1], v[: past or 1]):
        *writing, _ = ops.attention_steps(
            ops.LADDERS["attention"][0], keys, keys, values, cache, np.array([0]), keys.copy(), 1, {}
        )
        Program(writing).run(1)
    out = np.full_like(q, np.nan)
    steps = ops.attention_steps(kernel, q, k[past:], v[past:], cache, np.array([past]), out, threads, {})
    Program(steps).run(threads)
    return out
