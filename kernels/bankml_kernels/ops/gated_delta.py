"""The gated delta rule. A head's state S is a matrix from keys to values, and each token does this:

    S = decay * S;  S += outer(k, beta * (v - k @ S));  out = q @ S

Value head `h` reads key head `h % key_heads`. A lane is a column of S, so nothing is added across lanes.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bankml_kernels.ops.record import WIDTHS, OpKernel, grain_of, require_floats
from bankml_kernels.runtime.cpu import NEON, InstructionSet
from bankml_kernels.runtime.jit import inline, jit
from bankml_kernels.runtime.program import Split, Step
from bankml_kernels.simd import (
    Vec,
    Vectors,
    fma,
    load,
    load_repeated,
    prefetch,
    scratch,
    splat,
    store,
    sum_lanes,
    unrolled,
    vectors,
)

STRIP = CHUNK = 16  # columns, and tokens
MAX_HEAD_SIZE = 256  # the chunked form keeps a head's state on the stack
_FLOATS, _HEAD = Vec("f32", STRIP), Vec("f32", MAX_HEAD_SIZE)
_STATE_STRIPS, _BOTH = MAX_HEAD_SIZE**2 // STRIP, 2 * CHUNK
_FEWEST_CHUNKED = 8
_FORGOTTEN = np.float32(1e-20)  # less counts as nothing, so that no slow subnormal number is made from it


def gated_delta_steps(
    kernel: OpKernel,
    qkv: np.ndarray,
    decay: np.ndarray,
    beta: np.ndarray,
    state: np.ndarray,
    out: np.ndarray,
) -> list[Step]:
    """`qkv` is (tokens, heads, head_size): the query heads, as many key heads, and then the value heads.

    `decay` and `beta` are (tokens, value heads), `state` is (value heads, head_size, head_size), and `out`
    is as the values are.
    """
    kernel.require("gated_delta")
    require_floats("out", out, "tokens", "value heads", "head_size", written=True)
    tokens, heads, size = out.shape
    require_floats("qkv", qkv, tokens, "heads", size)
    require_floats("decay", decay, tokens, heads)
    require_floats("beta", beta, tokens, heads)
    require_floats("state", state, heads, size, size, written=True)
    key_heads, odd = divmod(qkv.shape[1] - heads, 2)
    if odd or key_heads < 1 or heads % key_heads:
        raise ValueError(f"{qkv.shape[1]} heads are not {heads} of values and their queries and keys")
    if size % STRIP or size > MAX_HEAD_SIZE:
        raise ValueError(f"a gated delta head is a multiple of {STRIP} up to {MAX_HEAD_SIZE}, not {size}")
    return [kernel.step(qkv, decay, beta, Split(np.arange(heads)), Split(state), out)]


def gates_step(
    qkv: np.ndarray, alpha: np.ndarray, beta: np.ndarray, rates: np.ndarray, bias: np.ndarray, epsilon: float
) -> Step:
    """In place: queries and keys to unit length, the queries then over sqrt(head_size), and both gates.

    `alpha` becomes the decay, exp(rate * softplus(alpha + bias)), and `beta` its own sigmoid.
    """
    arguments = Split(qkv), Split(alpha), Split(beta), rates, bias, np.float32(epsilon)
    return Step(_gates, arguments, grain_of(qkv[0].size))


@jit
def _gates(
    qkv: np.ndarray,
    alpha: np.ndarray,
    beta: np.ndarray,
    rates: np.ndarray,
    bias: np.ndarray,
    epsilon: np.float32,
) -> None:
    size, key_heads, one = qkv.shape[2], (qkv.shape[1] - len(rates)) // 2, np.float32(1)
    for token in range(len(qkv)):
        for head in range(2 * key_heads):
            row, squares = qkv[token, head], splat(_FLOATS, 0)
            for i in range(0, size, STRIP):
                squares = fma(load(_FLOATS, row, i), load(_FLOATS, row, i), squares)
            scale = one / np.sqrt(
                (sum_lanes(squares) + epsilon) * np.float32(size if head < key_heads else 1)
            )
            for i in range(0, size, STRIP):
                store(row, i, load(_FLOATS, row, i) * scale)
        for head in range(len(rates)):
            x = alpha[token, head] + bias[head]
            decay = np.exp(rates[head] * (x if x > 20 else np.log1p(np.exp(x))))
            alpha[token, head] = _flushed(decay)
            beta[token, head] = one / (one + np.exp(-beta[token, head]))


@inline
def _flushed(factor: np.float32) -> np.float32:
    return np.float32(0) if factor < _FORGOTTEN else factor


@jit
def reference(
    qkv: np.ndarray,
    decay: np.ndarray,
    beta: np.ndarray,
    heads: np.ndarray,
    state: np.ndarray,
    out: np.ndarray,
) -> None:
    """`state[i]` belongs to the value head `heads[i]`. The other arrays have every head."""
    size, key_heads = out.shape[2], (qkv.shape[1] - out.shape[1]) // 2
    q, k, v = qkv[:, :key_heads], qkv[:, key_heads : 2 * key_heads], qkv[:, 2 * key_heads :]
    for place, head in enumerate(heads):
        own, key_head = state[place], head % key_heads
        for token in range(len(v)):
            for column in range(size):
                recalled = result = 0.0
                for row in range(size):
                    own[row, column] *= decay[token, head]
                    recalled += np.float64(k[token, key_head, row]) * own[row, column]
                change = beta[token, head] * (v[token, head, column] - recalled)
                for row in range(size):
                    own[row, column] += k[token, key_head, row] * change
                    result += np.float64(q[token, key_head, row]) * own[row, column]
                out[token, head, column] = result


class _Head(NamedTuple):
    """One value head's share of a call. All but `state` have a row for each token."""

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    decay: np.ndarray
    beta: np.ndarray
    state: np.ndarray
    out: np.ndarray


@inline
def _recurrent(head: _Head) -> None:
    """Two passes for a token, in the order of memory: only the first waits for it."""
    size, state = len(head.state), head.state
    for token in range(len(head.v)):
        sums, decay = scratch(_HEAD, 2), head.decay[token]
        for at in range(0, size, STRIP):
            store(sums, (0, at), splat(_FLOATS, 0))
            store(sums, (1, at), splat(_FLOATS, 0))
        for row in range(0, size, 4):
            for at in range(0, size, STRIP):
                total = load(_FLOATS, sums, (0, at))
                for i in unrolled(4):
                    key = load_repeated(_FLOATS, head.k, (token, row + i), 4)
                    total = fma(key, load(_FLOATS, state, (row + i, at)), total)
                store(sums, (0, at), total)
        for at in range(0, size, STRIP):
            error = load(_FLOATS, head.v, (token, at)) - load(_FLOATS, sums, (0, at)) * decay
            store(sums, (0, at), error * head.beta[token])
        for row in range(0, size, 2):
            for at in range(0, size, STRIP):
                change, total = load(_FLOATS, sums, (0, at)), load(_FLOATS, sums, (1, at))
                for i in unrolled(2):
                    prefetch(state, (size + row + i, at))  # the next head's
                    key = load_repeated(_FLOATS, head.k, (token, row + i), 4)
                    new = fma(key, change, load(_FLOATS, state, (row + i, at)) * decay)
                    store(state, (row + i, at), new)
                    total = fma(load_repeated(_FLOATS, head.q, (token, row + i), 4), new, total)
                store(sums, (1, at), total)
        for at in range(0, size, STRIP):
            store(head.out, (token, at), load(_FLOATS, sums, (1, at)))


class _Chunk(NamedTuple):
    """Tokens past the end have no key, query or decay, and so change nothing."""

    rows: np.ndarray  # (2 * CHUNK, head_size): the keys, and then the queries
    columns: np.ndarray  # (head_size, CHUNK): the keys again
    overlaps: np.ndarray  # (2 * CHUNK, CHUNK): each of `rows` times each key, decayed since that key
    kept: np.ndarray  # (CHUNK,): how much is left, at each token, of the state before the chunk


def _chunked(together: int) -> Callable[..., None]:
    """The state is read and written once for a chunk of tokens, by two small matrix products."""

    @inline
    def add_product(a: np.ndarray, first: int, b: np.ndarray, depth: int, sums: Vectors) -> None:
        for term in range(depth):
            right = load(_FLOATS, b, (term, 0))
            for row in unrolled(together):
                sums[row] = fma(load_repeated(_FLOATS, a, (first + row, term), 4), right, sums[row])

    @inline
    def multiply(rows: np.ndarray, b: np.ndarray, size: int, out: np.ndarray) -> None:
        for first in range(0, _BOTH, together):
            sums = vectors(_FLOATS, together)
            add_product(rows, first, b, size, sums)
            for row in unrolled(together):
                store(out, (first + row, 0), sums[row])

    @inline
    def gather(head: _Head, first: int, count: int, chunk: _Chunk) -> None:
        """Leaves `columns` decayed to the chunk's end."""
        size, since, kept = len(head.state), scratch(_FLOATS, 1)[0], np.float32(1)
        for token in range(CHUNK):
            source, factor = first + min(token, count - 1), np.float32(token < count)
            for at in range(0, size, STRIP):
                prefetch(head.k, (source + CHUNK, at))
                prefetch(head.q, (source + CHUNK, at))
                prefetch(head.v, (source, at))
                store(chunk.rows, (token, at), load(_FLOATS, head.k, (source, at)) * factor)
                store(chunk.rows, (CHUNK + token, at), load(_FLOATS, head.q, (source, at)) * factor)
            for i in range(size):
                chunk.columns[i, token] = chunk.rows[token, i]
        multiply(chunk.rows, chunk.columns, size, chunk.overlaps)
        store(since, 0, splat(_FLOATS, 0))
        for token in range(count):
            for earlier in range(token):
                since[earlier] = _flushed(since[earlier] * head.decay[first + token])
            since[token] = 1
            chunk.kept[token] = kept = _flushed(kept * head.decay[first + token])
            for row in range(token, _BOTH, CHUNK):
                store(
                    chunk.overlaps,
                    (row, 0),
                    load(_FLOATS, chunk.overlaps, (row, 0)) * load(_FLOATS, since, 0),
                )
        for i in range(size):
            store(chunk.columns, (i, 0), load(_FLOATS, chunk.columns, (i, 0)) * load(_FLOATS, since, 0))

    @inline
    def advance(head: _Head, first: int, count: int, chunk: _Chunk, strip: np.ndarray, at: int) -> None:
        """One strip of the state, through the chunk."""
        recalled, changes = scratch(_FLOATS, _BOTH), scratch(_FLOATS, CHUNK)
        multiply(chunk.rows, strip, len(strip), recalled)
        for token in range(count):
            by_key = load(_FLOATS, recalled, (token, 0)) * chunk.kept[token]
            by_query = load(_FLOATS, recalled, (CHUNK + token, 0)) * chunk.kept[token]
            for earlier in range(token):
                change = load(_FLOATS, changes, (earlier, 0))
                by_key = fma(load_repeated(_FLOATS, chunk.overlaps, (token, earlier), 4), change, by_key)
                by_query = fma(
                    load_repeated(_FLOATS, chunk.overlaps, (CHUNK + token, earlier), 4), change, by_query
                )
            change = (load(_FLOATS, head.v, (first + token, at)) - by_key) * head.beta[first + token]
            store(changes, (token, 0), change)
            store(head.out, (first + token, at), by_query + change * chunk.overlaps[CHUNK + token, token])
        for top in range(0, len(strip), together):
            sums = vectors(_FLOATS, together)
            for row in unrolled(together):
                sums[row] = load(_FLOATS, strip, (top + row, 0)) * chunk.kept[count - 1]
            add_product(chunk.columns, top, changes, count, sums)
            for row in unrolled(together):
                store(strip, (top + row, 0), sums[row])

    @inline
    def run(head: _Head) -> None:
        size, tokens = len(head.state), len(head.v)
        if tokens < _FEWEST_CHUNKED:
            _recurrent(head)
            return
        # In the state itself, a strip's rows would all fall in a few sets of the cache.
        strips = scratch(_FLOATS, _STATE_STRIPS)
        chunk = _Chunk(
            scratch(_HEAD, _BOTH),
            scratch(_FLOATS, MAX_HEAD_SIZE),
            scratch(_FLOATS, _BOTH),
            scratch(_FLOATS, 1)[0],
        )
        for row in range(size):
            for at in range(0, size, STRIP):
                store(strips, (at // STRIP * size + row, 0), load(_FLOATS, head.state, (row, at)))
        for first in range(0, tokens, CHUNK):
            count = min(CHUNK, tokens - first)
            gather(head, first, count, chunk)
            for strip in range(size // STRIP):
                advance(head, first, count, chunk, strips[strip * size : (strip + 1) * size], strip * STRIP)
        for row in range(size):
            for at in range(0, size, STRIP):
                store(head.state, (row, at), load(_FLOATS, strips, (at // STRIP * size + row, 0)))

    return run


def _by_head(run: Callable[..., None]) -> Callable[..., None]:
    @jit
    def gated_delta(
        qkv: np.ndarray,
        decay: np.ndarray,
        beta: np.ndarray,
        heads: np.ndarray,
        state: np.ndarray,
        out: np.ndarray,
    ) -> None:
        key_heads = (qkv.shape[1] - out.shape[1]) // 2
        for place, head in enumerate(heads):
            q, k = qkv[:, head % key_heads], qkv[:, key_heads + head % key_heads]
            v = qkv[:, 2 * key_heads + head]
            run(_Head(q, k, v, decay[:, head], beta[:, head], state[place], out[:, head]))

    return gated_delta


def _chunked_rung(isa: InstructionSet) -> OpKernel:
    function, order = _by_head(_chunked(8 if isa.lanes == 16 else 4)), f"chunks of {CHUNK} tokens"
    return OpKernel(f"chunked_{isa.name}", "gated_delta", function, isa.features, order)


LADDER = (
    OpKernel("reference", "gated_delta", reference, order="token by token, with float64 sums"),
    OpKernel("recurrent", "gated_delta", _by_head(_recurrent), order="token by token"),
    *map(_chunked_rung, (NEON, *WIDTHS)),
)
