"""Seeded inputs for the ops' check: ordinary ones, and the kinds that break kernels.

A shape is (width,) for norm, SwiGLU and convolution; (heads, head size, rotated dimensions, distance within
a pair) for RoPE; and (heads, KV heads, head size, the most cells) for attention, which may add a lower
limit on the cells of a long batch.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from bankml.conformance.op_calls import Attention, Convolution, Norm, OpCall, Rotation, Swiglu
from bankml.conformance.result import Shape
from bankml_kernels.ops import Rope
from bankml_kernels.ops.convolution import TAPS

NamedCall = tuple[str, OpCall]

MAX_CELLS = 1 << 17
_WIDTHS = (1,), (77,), (576,), (28672,)
USUAL_SHAPES: dict[str, tuple[Shape, ...]] = {
    "norm": _WIDTHS,
    "swiglu": _WIDTHS,
    "convolution": _WIDTHS,
    "rope": ((9, 64, 64, 1), (2, 128, 128, 64), (3, 40, 40, 1), (1, 40, 40, 20), (5, 80, 32, 16)),
    # The deepest is past what 16 bits count.
    "attention": ((9, 3, 64, 1100), (4, 2, 128, 8200, 4200), (2, 2, 72, 66_000, 2100)),
}
_BATCHES, _WHOLE_BATCH = (1, 2, 13, 67), 513
_MOST_VALUES = 1 << 19  # in a batch, so that a wide one has fewer tokens
# Tokens and the cells that the last of them sees: around the ends of tiles, and of each form's range.
_ATTENTION_BATCHES = (
    (1, 1),
    (1, 2),
    (1, 64),
    (1, 65),
    (1, 257),
    (2, 2),
    (5, 131),
    (13, 70),
    (64, 64),
    (67, 300),
)


def op_cases(op: str, shapes: Iterable[Shape]) -> Iterator[NamedCall]:
    for shape in shapes:
        yield from _CASES[op](np.random.default_rng(shape), *shape)


def ordinary_call(op: str, shape: Shape, tokens: int, depth: int) -> OpCall:
    """For timing. `depth` tokens come before these."""
    rng = np.random.default_rng(0)
    if op == "attention":
        return _attention(rng, tokens, depth + tokens, *shape[:3])
    if op == "rope":
        return _rotation(rng, tokens, depth, *shape)
    return {"norm": _norm, "swiglu": _swiglu, "convolution": _convolution}[op](rng, tokens, *shape)


def _normal(rng: np.random.Generator, *shape: int, scale: float = 1) -> np.ndarray:
    return rng.standard_normal(shape, np.float32) * np.float32(scale)


def _batches(width: int) -> list[int]:
    return [tokens for tokens in (*_BATCHES, _WHOLE_BATCH) if tokens <= 2 or tokens * width <= _MOST_VALUES]


def _norm(rng: np.random.Generator, rows: int, width: int) -> Norm:
    return Norm(_normal(rng, rows, width), _normal(rng, width), 1e-5)


def _norm_cases(rng: np.random.Generator, width: int) -> Iterator[NamedCall]:
    for rows in _batches(width):
        yield f"{rows} rows of {width}", _norm(rng, rows, width)
    call = _norm(rng, 6, width)
    call.x[0], call.x[1, 0], call.x[2, -1], call.x[3, width // 2] = 0, 3000, -3000, 80_000
    call.x[4:] *= np.array(
        [[1e-3], [1e-6]], np.float32
    )  # where epsilon matters, and where it is all there is
    for epsilon in 1e-5, 1e-6:
        yield f"zeros, outliers and faint rows of {width}, epsilon {epsilon}", replace(call, epsilon=epsilon)


def _swiglu(rng: np.random.Generator, tokens: int, width: int) -> Swiglu:
    return Swiglu(_normal(rng, tokens, width, scale=2), _normal(rng, tokens, width))


def _swiglu_cases(rng: np.random.Generator, width: int) -> Iterator[NamedCall]:
    for tokens in _batches(width):
        yield f"{tokens} tokens of {width}", _swiglu(rng, tokens, width)
    call = _swiglu(rng, 5, width)
    call.gate[...] *= np.array([[0], [1e-6], [5], [50], [5000]], np.float32)  # exp overflows from 89
    yield f"zero, faint and huge gates of {width}", call


def _convolution(rng: np.random.Generator, tokens: int, width: int) -> Convolution:
    return Convolution(
        _normal(rng, tokens, 3 * width), _normal(rng, TAPS, width), _normal(rng, TAPS - 1, width)
    )


def _convolution_cases(rng: np.random.Generator, width: int) -> Iterator[NamedCall]:
    for tokens in _batches(width):
        yield f"{tokens} tokens of {width}", _convolution(rng, tokens, width)
    call = _convolution(rng, 3, width)
    call.history[...], call.bcx[1] = 0, 3000 * call.bcx[1]
    yield f"no history, and outliers, of {width}", call


def _rotation(
    rng: np.random.Generator, tokens: int, position: int, heads: int, head_size: int, dims: int, apart: int
) -> Rotation:
    rope = Rope(dims, pairing="adjacent" if apart == 1 else "halves")
    return Rotation(_normal(rng, tokens, heads, head_size), rope, position)


def _rope_cases(rng: np.random.Generator, *shape: int) -> Iterator[NamedCall]:
    heads, head_size, dims, apart = shape
    described = f"{heads} heads of {head_size}, turning {dims} values that are {apart} apart"
    for tokens in _batches(heads * head_size):
        # Only far into a context does every pair turn enough to be told from one that was left alone.
        position = 3 if tokens == 2 else 30_000
        yield f"{tokens} tokens from {position}, {described}", _rotation(rng, tokens, position, *shape)


def _attention(
    rng: np.random.Generator, tokens: int, cells: int, heads: int, kv_heads: int, head_size: int
) -> Attention:
    k, v = _normal(rng, 2, cells, kv_heads, head_size)
    return Attention(_normal(rng, tokens, heads, head_size, scale=1.5), k, v)


def _attention_cases(
    rng: np.random.Generator, heads: int, kv_heads: int, head_size: int, deepest: int, prompt: int = 16_500
) -> Iterator[NamedCall]:
    def named(call: Attention, remark: str = "") -> NamedCall:
        (tokens, heads, _), (cells, kv_heads, _) = call.q.shape, call.k.shape
        return f"{remark}{tokens} tokens, {cells} cells, {heads} heads of {head_size} on {kv_heads}", call

    for tokens, cells in _ATTENTION_BATCHES:
        yield named(_attention(rng, tokens, cells, heads, kv_heads, head_size))
    for tokens in 1, 13:
        call = _attention(rng, tokens, 200, heads, kv_heads, head_size)
        yield named(replace(call, q=40 * call.q), "scores that overflow exp, ")
        yield named(replace(call, q=-np.abs(20 * call.q), k=np.abs(call.k)), "scores that underflow exp, ")
    # The long ones have few heads, for the sake of time.
    group, deepest, pair = heads // kv_heads, min(deepest, MAX_CELLS), min(2, kv_heads)
    for tokens, cells, few in (
        (_WHOLE_BATCH, _WHOLE_BATCH + 7, (1, 1)),
        (64, min(deepest, prompt), (1, 1)),
        (13, deepest // 8, (1, 1)),
        (2, deepest // 8, (pair * group, pair)),
        (1, deepest, (group, 1)),
    ):
        call = _attention(rng, tokens, max(tokens, cells), *few, head_size)
        call.v[[0, -1]] *= 1000  # among so many cells, a lost end would otherwise not show
        yield named(call)


_CASES: dict[str, Callable[..., Iterator[NamedCall]]] = {
    "norm": _norm_cases,
    "swiglu": _swiglu_cases,
    "convolution": _convolution_cases,
    "rope": _rope_cases,
    "attention": _attention_cases,
}
