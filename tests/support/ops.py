"""Runs one op's kernel on arrays, and works out the same op in float64."""

import dataclasses

import numpy as np

from bankml_kernels import ops
from bankml_kernels.cpu import target_features
from bankml_kernels.kernel import GGML_ORDER
from bankml_kernels.program import Program


def every_rung(op):
    """Op kernels use no instruction by name, so those shaped for wider registers run anywhere, slowly."""
    return [dataclasses.replace(kernel, features=frozenset()) for kernel in ops.LADDERS[op]]


def exact_rung(op, features=None):
    features = features or target_features()
    return [k for k in ops.LADDERS[op] if k.order == GGML_ORDER and k.features <= features][-1]


def normal(seed, *shape, scale=1.0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(scale)


def assert_same_bits(ours, theirs):
    """A NaN matches any other NaN."""
    ours, theirs = (np.where(np.isnan(x), np.float32("nan"), x).view(np.uint32) for x in (ours, theirs))
    np.testing.assert_array_equal(ours, theirs, strict=True)


def norm(kernel, x, weight, epsilon):
    out = x.copy()
    Program(ops.norm_steps(kernel, out, weight, epsilon, out)).run(2)
    return out


def rope(kernel, x, position, settings):
    out, table = x.copy(), ops.rope_table(settings, len(x))
    tabulate = ops.rope_table_step(settings, np.array([position]), table)
    Program([tabulate, *ops.rope_steps(kernel, out, table, settings)]).run(2)
    return out


def swiglu(kernel, gate, up):
    out = np.full_like(gate, np.nan)
    Program(ops.swiglu_steps(kernel, gate, up, out)).run(2)
    return out


def attention_inputs(tokens, cells, heads, kv_heads, head_size, scale=1.5):
    """Queries for the last `tokens` cells, and keys and values for all of them."""
    kv_shape = cells, kv_heads, head_size
    return normal(cells, tokens, heads, head_size, scale=scale), normal(1, *kv_shape), normal(2, *kv_shape)


def attention(kernel, q, k, v, threads=2):
    """On a cache that was rewound, and whose stale cells are all NaN."""
    past, cache = len(k) - len(q), ops.kv_cache(k.shape[1], k.shape[2], len(k) + 70)
    stale = np.full((len(k) + 70, *k.shape[1:]), np.nan, np.float32)
    for keys, values in (stale, stale), (k[: past or 1], v[: past or 1]):
        steps = ops.attention_steps(
            ops.LADDERS["attention"][0], keys, keys, values, cache, np.array([0]), keys.copy(), 1, {}
        )
        steps[0].call()
    out = np.full_like(q, np.nan)
    steps = ops.attention_steps(kernel, q, k[past:], v[past:], cache, np.array([past]), out, threads, {})
    Program(steps).run(threads)
    return out


def attention_in_float64(q, k, v):
    (tokens, heads, head_size), (cells, kv_heads, _) = q.shape, k.shape
    k, v = (np.repeat(x.astype(np.float16).astype(float), heads // kv_heads, axis=1) for x in (k, v))
    scores = np.einsum("thd,chd->htc", q, k) / np.sqrt(head_size)
    scores = np.where(np.tri(tokens, cells, cells - tokens, bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("htc,chd->thd", weights / weights.sum(-1, keepdims=True), v)
