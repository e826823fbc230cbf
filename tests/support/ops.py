"""Picks op kernels, and works out attention in float64."""

import dataclasses

import numpy as np

from bankml_kernels import ops
from bankml_kernels.matmul.kernel import GGML_ORDER
from bankml_kernels.runtime.cpu import target_features


def every_rung(op):
    """Op kernels use no instruction by name, so those shaped for wider registers run anywhere, slowly."""
    return [dataclasses.replace(kernel, features=frozenset()) for kernel in ops.LADDERS[op]]


def exact_rung(op, features=None):
    features = features or target_features()
    return [k for k in ops.LADDERS[op] if k.order == GGML_ORDER and k.features <= features][-1]


def assert_same_bits(ours, theirs):
    """A NaN matches any other NaN."""
    ours, theirs = (np.where(np.isnan(x), np.float32("nan"), x).view(np.uint32) for x in (ours, theirs))
    np.testing.assert_array_equal(ours, theirs, strict=True)


def attention_in_float64(q, k, v):
    (tokens, heads, head_size), (cells, kv_heads, _) = q.shape, k.shape
    k, v = (np.repeat(x.astype(np.float16).astype(float), heads // kv_heads, axis=1) for x in (k, v))
    scores = np.einsum("thd,chd->htc", q, k) / np.sqrt(head_size)
    scores = np.where(np.tri(tokens, cells, cells - tokens, bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("htc,chd->thd", weights / weights.sum(-1, keepdims=True), v)
