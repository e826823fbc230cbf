"""Causal grouped-query attention on the cache: the builder, and the specifications.

`sliding_attention` is the op for layers with a window or with sinks. Its cache is a ring.
"""

import math
from typing import Any

import numpy as np

from bankml_kernels.ops.cache import TILE, KVCache, append, key_at, ring_cells, shapes, value_at
from bankml_kernels.ops.online_softmax import NO_WINDOW, Sight
from bankml_kernels.ops.quantised_cache import (
    AnyCache,
    QuantisedCache,
    appender,
    rotation,
    rotation_sizes,
    shape_of,
    type_of,
)
from bankml_kernels.ops.record import OpKernel, grain_of, require_floats, require_position
from bankml_kernels.runtime.jit import inline, jit
from bankml_kernels.runtime.memory import aligned_zeros, reused
from bankml_kernels.runtime.program import Split, Step


def attention_steps(
    kernel: OpKernel,
    q: np.ndarray,
    k: np.ndarray | None,
    v: np.ndarray | None,
    cache: AnyCache,
    position: np.ndarray,
    out: np.ndarray,
    threads: int,
    workspace: dict[Any, Any],
    sight: Sight | None = None,
    skipped: int = 0,
) -> list[Step]:
    """Writes `k` and `v` to the cache from cell `position[0]` on, then attends from `q` into `out`.

    `q` and `out` are (tokens, heads, head_size), and `k` and `v` (tokens, kv_heads, head_size). They are None
    where an earlier layer has filled the cache, and `q` may then leave out `skipped` tokens. An exact kernel
    gives the bits of `threads` threads, whatever count it runs on. Layers may share a `workspace`.
    """
    kernel.require("sliding_attention" if sight else "attention")
    if type_of(cache) not in kernel.caches:
        raise ValueError(f"kernel {kernel.name!r} cannot read a {type_of(cache)} KV cache")
    _validate(q, k, v, cache, out)
    require_position(position)
    if threads < 1:
        raise ValueError(f"threads must be at least 1, not {threads}")
    (tokens, heads, head_size), kv_heads = q.shape, cache.keys.shape[1]
    checked, seeing = np.zeros(1, np.int64), [sight] if sight else []
    steps = [Step(_check_position, (position, skipped, _last_position(cache, q, sight), checked))]
    if k is not None:
        writer = appender(cache.bits, head_size) if isinstance(cache, QuantisedCache) else append
        arguments = k, v, cache, checked, Split(np.arange(kv_heads))
        steps.append(Step(writer, arguments, grain_of(4 * tokens * head_size)))
    if kernel.plan and isinstance(cache, QuantisedCache):
        rotated = reused(workspace, "rotated queries", aligned_zeros, q.shape, np.float32)
        keys, values = rotation_sizes(head_size)
        attend = kernel.plan(rotated, cache, checked, out, threads, workspace, *seeing)
        return [*steps, _rotating(q, rotated, keys), *attend, _rotating(out, out, values)]
    if kernel.plan:
        return [*steps, *kernel.plan(q, cache, checked, out, threads, workspace, *seeing)]
    token, head = np.divmod(np.arange(tokens * heads), heads)
    places = Split(np.stack([token, head // (heads // kv_heads)], axis=1))
    q_rows, out_rows = (Split(array.reshape(-1, head_size)) for array in (q, out))
    own = (sight.window, Split(sight.sinks[head])) if sight else ()
    return [*steps, kernel.step(q_rows, places, cache, checked, *own, out_rows)]


def _last_position(cache: AnyCache, q: np.ndarray, sight: Sight | None) -> int:
    capacity = len(cache.keys) * TILE
    if sight:
        require_floats("sinks", sight.sinks, q.shape[1])
        if sight.window < 1:
            raise ValueError(f"a window holds at least one token, not {sight.window}")
    return NO_WINDOW if sight and capacity >= ring_cells(sight.window, len(q)) else capacity - len(q)


@jit
def _check_position(position: np.ndarray, skipped: int, last: int, checked: np.ndarray) -> None:
    """A Program runs on after a step has raised, so later steps read the position from `checked`."""
    if not 0 <= position[0] + skipped <= last:
        raise ValueError("these tokens do not fit in the KV cache at this position")
    checked[0] = position[0] + skipped


def _rotating(x: np.ndarray, out: np.ndarray, size: int) -> Step:
    head_size = x.shape[-1]
    rows = Split(x.reshape(-1, head_size)), Split(out.reshape(-1, head_size))
    return Step(rotation(head_size, size), rows, grain_of(head_size))


def _validate(q: np.ndarray, k: Any, v: Any, cache: AnyCache, out: np.ndarray) -> None:
    require_floats("q", q, "tokens", "heads", "head_size")
    tokens, heads, head_size = q.shape
    if k is not None:
        require_floats("k", k, tokens, "kv_heads", head_size)
        require_floats("v", v, *k.shape)
    require_floats("out", out, *q.shape, written=True)
    kv_heads, capacity = (cache.keys if k is None else k).shape[1], len(cache.keys) * TILE
    if heads % kv_heads:
        raise ValueError(f"{heads} heads cannot share {kv_heads} KV heads evenly")
    if np.may_share_memory(q, out):
        raise ValueError("attention cannot write over q")
    sizes = kv_heads, head_size, capacity
    if isinstance(cache, QuantisedCache):
        expected, dtype = [shape_of(cache.bits, *sizes)] * 2, "int8"
    else:
        expected, dtype = list(shapes(*sizes)), "uint16"
    for array, shape in zip(cache[:2], expected, strict=True):
        if array.shape != shape or array.dtype != dtype or not array.flags.carray:
            raise ValueError(f"the cache was not made for {kv_heads} KV heads of size {head_size}")
    if tokens > capacity:
        raise ValueError(f"{tokens} tokens do not fit in a cache of {capacity}")


@inline
def _score(q: np.ndarray, cache: KVCache, cell: int, kv_head: int) -> float:
    total = 0.0
    for dim in range(len(q)):
        total += np.float64(q[dim]) * key_at(cache, cell, kv_head, dim)
    return total / math.sqrt(len(q))


@jit
def reference(
    q: np.ndarray, places: np.ndarray, cache: KVCache, position: np.ndarray, out: np.ndarray
) -> None:
    """`q` and `out` are (rows, head_size). `places` has each row's token in the batch, and its KV head."""
    for row in range(len(q)):
        cells, kv_head = position[0] + places[row, 0] + 1, places[row, 1]
        largest, total = -math.inf, 0.0
        for cell in range(cells):
            largest = max(largest, _score(q[row], cache, cell, kv_head))
        out[row] = 0
        for cell in range(cells):
            weight = math.exp(_score(q[row], cache, cell, kv_head) - largest)
            total += weight
            for dim in range(q.shape[1]):
                out[row, dim] += weight * value_at(cache, cell, kv_head, dim)
        for dim in range(q.shape[1]):
            out[row, dim] /= total


@jit
def sliding_reference(
    q: np.ndarray,
    places: np.ndarray,
    cache: KVCache,
    position: np.ndarray,
    window: int,
    sinks: np.ndarray,
    out: np.ndarray,
) -> None:
    """A row sees its last `window` tokens, and a cell of no value that scores `sinks[row]`."""
    ring = len(cache.keys) * TILE
    for row in range(len(q)):
        end, kv_head = position[0] + places[row, 0] + 1, places[row, 1]
        largest: float = np.float64(sinks[row])
        for token in range(max(0, end - window), end):
            largest = max(largest, _score(q[row], cache, token % ring, kv_head))
        out[row], total = 0, math.exp(sinks[row] - largest)
        for token in range(max(0, end - window), end):
            weight = math.exp(_score(q[row], cache, token % ring, kv_head) - largest)
            total += weight
            for dim in range(q.shape[1]):
                out[row, dim] += weight * value_at(cache, token % ring, kv_head, dim)
        for dim in range(q.shape[1]):
            out[row, dim] /= total


REFERENCE, SLIDING_REFERENCE = (
    OpKernel("reference", op, function, order="two passes, cell by cell")
    for op, function in (("attention", reference), ("sliding_attention", sliding_reference))
)
