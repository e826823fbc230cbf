"""Rotary position embedding. The angles are tabulated once for a forward pass, and every layer reads them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bankml_kernels.matmul.kernel import GGML_ORDER, X86_ORDER
from bankml_kernels.ops.record import OpKernel, grain_of, require_floats, require_position
from bankml_kernels.runtime.cpu import AVX2, NEON
from bankml_kernels.runtime.jit import inline, jit
from bankml_kernels.runtime.memory import aligned_zeros
from bankml_kernels.runtime.program import Split, Step
from bankml_kernels.simd import Vec, Vector, bitcast, fma, load, store

PAIRINGS = ("adjacent", "halves")
FIRST, SECOND = 0, 1
# How ggml rounds the pairs past a multiple of this many values depends on its compiler's tuning.
EXACT_MULTIPLE = 8
_LANES = 8
_FLOATS, _PAIRS = Vec("f32", _LANES), Vec("u64", _LANES // 2)
_ZERO, _ONE, _TWO = np.float32(0), np.float32(1), np.float32(2)


@dataclass(frozen=True)
class Rope:
    """What llama.cpp passes to ggml_rope_ext. YaRN is on where `ext_factor` is not zero."""

    dims: int
    base: float = 10000.0
    pairing: str = "adjacent"
    frequency_scale: float = 1.0
    ext_factor: float = 0.0
    attn_factor: float = 1.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    original_context: int = 0
    frequency_factors: tuple[float, ...] | None = None  # each pair's frequency is divided by its own

    def __post_init__(self) -> None:
        if self.pairing not in PAIRINGS:
            raise ValueError(f"RoPE pairs {' or '.join(PAIRINGS)}, not {self.pairing!r}")
        if self.dims < 4 or self.dims % 2:
            raise ValueError(f"RoPE rotates an even number of dimensions from 4, not {self.dims}")
        yarn = ("beta_fast", "beta_slow", "original_context") if self.ext_factor else ()
        for name in "base", "frequency_scale", *yarn:
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"RoPE's {name} must be positive and finite, not {getattr(self, name)}")
        if self.frequency_factors is not None:
            factors = tuple(map(float, self.frequency_factors))
            if len(factors) != self.dims // 2 or not all(factor > 0 for factor in factors):
                raise ValueError(f"RoPE over {self.dims} dimensions needs {self.dims // 2} positive factors")
            object.__setattr__(self, "frequency_factors", factors)

    @property
    def apart(self) -> int:
        """The distance between two values that rotate together."""
        return self.dims // 2 if self.pairing == "halves" else 1


class _Numbers(NamedTuple):
    base: np.float32
    frequency_scale: np.float32
    ext_factor: np.float32
    attn_factor: np.float32
    beta_fast: np.float32
    beta_slow: np.float32
    original_context: np.float32


def rope_table(rope: Rope, tokens: int) -> np.ndarray:
    """Room for each token's cosines and sines: (tokens, 2, dims).

    Value `i` of a head becomes `a * table[FIRST, i] + b * table[SECOND, i]`, where (a, b) is its pair.
    """
    return aligned_zeros((tokens, 2, rope.dims), np.float32)


def rope_table_step(rope: Rope, position: np.ndarray, table: np.ndarray) -> Step:
    """`position[0]`, read at each run, is that of the first token."""
    require_position(position)
    require_floats("table", table, "tokens", 2, rope.dims, written=True)
    numbers = _Numbers(*(np.float32(getattr(rope, name)) for name in _Numbers._fields))
    factors = np.array(rope.frequency_factors or [1] * (rope.dims // 2), np.float32)
    tokens = Split(np.arange(len(table)))
    return Step(_tabulate, (numbers, factors, rope.apart, position, tokens, Split(table)))


def rope_steps(kernel: OpKernel, x: np.ndarray, table: np.ndarray, rope: Rope) -> list[Step]:
    """Rotates the first `rope.dims` values of each head of `x`, (tokens, heads, head_size), in place."""
    kernel.require("rope")
    require_floats("x", x, "tokens", "heads", "head_size", written=True)
    require_floats("table", table, len(x), 2, rope.dims)
    if rope.dims > x.shape[2]:
        raise ValueError(f"RoPE cannot rotate {rope.dims} dimensions of a head of {x.shape[2]}")
    return [kernel.step(Split(x), Split(table), rope.apart, grain=grain_of(x[0].size))]


@inline
def _pair(pair: int, apart: int) -> tuple[int, int]:
    return (pair, pair + apart) if apart > 1 else (2 * pair, 2 * pair + 1)


@inline
def _pair_that_turns(rope: _Numbers, dims: np.float32, turns: np.float32) -> np.float32:
    """The pair, as a fraction, that makes so many turns over the original context."""
    return (
        dims * np.log(rope.original_context / (turns * _TWO * np.float32(np.pi))) / (_TWO * np.log(rope.base))
    )


@jit
def _tabulate(
    rope: _Numbers,
    factors: np.ndarray,
    apart: int,
    position: np.ndarray,
    tokens: np.ndarray,
    table: np.ndarray,
) -> None:
    """In float32 with ggml's roundings, for every rung: far out they move an angle by milliradians."""
    dims, magnitude = np.float32(table.shape[2]), rope.attn_factor
    ratio = np.power(rope.base, -_TWO / dims)
    low = max(_ZERO, np.floor(_pair_that_turns(rope, dims, rope.beta_fast)))
    high = min(dims - _ONE, np.ceil(_pair_that_turns(rope, dims, rope.beta_slow)))
    if rope.ext_factor:
        magnitude *= fma(np.float32(0.1), np.log(_ONE / rope.frequency_scale), _ONE)
    for row in range(len(table)):
        plain = np.float32(position[0] + tokens[row])
        for pair in range(len(factors)):
            extrapolated = plain / factors[pair]
            angle = rope.frequency_scale * extrapolated
            if rope.ext_factor:
                ramp = (np.float32(pair) - low) / max(np.float32(0.001), high - low)
                mix = (_ONE - min(_ONE, max(_ZERO, ramp))) * rope.ext_factor
                angle = fma(angle, _ONE - mix, extrapolated * mix)
            cos, sin = np.cos(angle) * magnitude, np.sin(angle) * magnitude
            first, second = _pair(pair, apart)
            table[row, FIRST, first], table[row, SECOND, first] = cos, -sin
            table[row, FIRST, second], table[row, SECOND, second] = sin, cos
            plain *= ratio


@jit
def reference(x: np.ndarray, table: np.ndarray, apart: int) -> None:
    dims = table.shape[2]
    for token in range(len(x)):
        for head in range(x.shape[1]):
            for pair in range(dims // 2):
                i, j = _pair(pair, apart)
                a, b = x[token, head, i], x[token, head, j]
                x[token, head, i] = a * table[token, FIRST, i] + b * table[token, SECOND, i]
                x[token, head, j] = a * table[token, FIRST, j] + b * table[token, SECOND, j]


@inline
def _turn(a: Vector, b: Vector, table: np.ndarray, i: int) -> Vector:
    return fma(a, load(_FLOATS, table, (FIRST, i)), b * load(_FLOATS, table, (SECOND, i)))


@inline
def _rotate_head(x: np.ndarray, table: np.ndarray, apart: int) -> None:
    pairs = table.shape[1] // 2
    whole = pairs - pairs % _LANES
    if apart > 1:
        for i in range(0, whole, _LANES):
            a, b = load(_FLOATS, x, i), load(_FLOATS, x, i + apart)
            store(x, i, _turn(a, b, table, i))
            store(x, i + apart, _turn(a, b, table, i + apart))
    else:
        for i in range(0, 2 * whole, _LANES):
            both = load(_PAIRS, x, i)
            low, high = both << 32, both >> 32
            store(
                x, i, _turn(bitcast(_FLOATS, low | low >> 32), bitcast(_FLOATS, high | high << 32), table, i)
            )
    for pair in range(whole, pairs):
        i, j = _pair(pair, apart)
        first, second = x[i], x[j]
        for at in range(i, j + 1, apart):
            x[at] = fma(first, table[FIRST, at], second * table[SECOND, at])


@jit
def fused(x: np.ndarray, table: np.ndarray, apart: int) -> None:
    """The product with a pair's first value is the fused one, as GCC compiles ggml."""
    for token in range(len(x)):
        for head in range(x.shape[1]):
            _rotate_head(x[token, head], table[token], apart)


LADDER = (
    OpKernel("reference", "rope", reference, order="no fused products"),
    OpKernel("fused_neon", "rope", fused, NEON.features, X86_ORDER),
    OpKernel("fused", "rope", fused, AVX2.features, GGML_ORDER),
)
