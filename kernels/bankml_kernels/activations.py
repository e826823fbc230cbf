"""How a matmul's input is prepared: ggml's Q8_0 quantisation, and what each kernel wants beside it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from bankml_kernels.blocks import SPAN
from bankml_kernels.runtime.jit import inline, jit
from bankml_kernels.runtime.memory import aligned_zeros
from bankml_kernels.runtime.program import Split, Step
from bankml_kernels.simd import (
    Vec,
    Vector,
    absolute,
    convert,
    load,
    max_lanes,
    maximum,
    rint,
    splat,
    store,
    sum_lanes,
    unrolled,
)
from bankml_kernels.simd.shapes import f16x1, f32x1, f32x32, i8x32, i32x32

_VALUES_A_GRAIN = 2048
OVERFLOWS_HALF = np.float32(65520)
_OVERFLOWS_FACTOR = np.float32(127 * 2.0**-128)


@dataclass(frozen=True)
class Activations:
    """`prepare(x, record)` fills a named tuple of flat arrays from flat float32 values.

    `fields` gives each array's dtype, and its length for every `span` values. `quantised` says whether the
    kernel then multiplies by ggml's quantised values or by the floats themselves, and `scheme` names ggml's
    type for them: Q8_0, Q8_1, Q8_K or BF16, or else KleidiAI's QA8DX. Together they say how it is checked.
    """

    name: str
    record: Any
    fields: tuple[tuple[type, int], ...]
    prepare: Callable[..., None]
    span: int = SPAN
    quantised: bool = True
    scheme: str = "Q8_0"

    def allocate(self, tokens: int, cols: int) -> Any:
        """A field of no length has one number for a token."""
        lengths = ((dtype, cols // self.span * count if count else 1) for dtype, count in self.fields)
        return self.record(*(aligned_zeros((tokens, length), dtype) for dtype, length in lengths))

    def step(self, x: np.ndarray, prepared: Any, label: Any = None) -> Step:
        """Fills what `allocate` gave from contiguous float32 (tokens, cols)."""
        units = (count for _, count in self.fields)
        parts = (Split(array.reshape(-1), unit=unit) for array, unit in zip(prepared, units, strict=True))
        args = Split(x.reshape(-1, copy=False), unit=self.span), self.record(*parts)
        return Step(self.prepare, args, _VALUES_A_GRAIN // self.span, label)


class Floats(NamedTuple):
    values: np.ndarray


@jit
def _copy(x: np.ndarray, into: Floats) -> None:
    for i in range(len(x)):
        into.values[i] = x[i]


FLOAT32 = Activations("float32", Floats, ((np.float32, 1),), _copy, span=1, quantised=False)


@inline
def to_half(value: np.float32) -> np.float32:
    """Infinite from OVERFLOWS_HALF on."""
    return sum_lanes(convert(f32x1, convert(f16x1, splat(f32x1, value))))


@inline
def quantise_span(x: np.ndarray, span: int, exact: bool = False) -> tuple[Vector, np.float32]:
    """32 values as i32x32 codes and their scale, with the bits of ggml's x86 quantiser.

    A scale that is too large for an f16 stays a float32, or if `exact` is infinite, as ggml's is.
    """
    values = load(f32x32, x, SPAN * span)
    largest = max_lanes(absolute(values))
    # Where the factor overflows, x86 converts to -128, as `maximum` does a NaN. The scale is then zero.
    no_factor = np.float32(0) if largest == 0 else np.float32(np.nan)
    factor = np.float32(127) / largest if largest > _OVERFLOWS_FACTOR else no_factor
    codes = convert(i32x32, maximum(rint(values * factor), splat(f32x32, -128)))
    scale = largest / np.float32(127)
    return codes, to_half(scale) if exact else min(to_half(scale), max(scale, OVERFLOWS_HALF))


class Quantised(NamedTuple):
    q: np.ndarray  # int8, one for each value
    d: np.ndarray  # float32, the scale of each 32 values


@jit
def quantise(x: np.ndarray, into: Quantised) -> None:
    for span in range(len(into.d)):
        codes, into.d[span] = quantise_span(x, span)
        store(into.q, SPAN * span, convert(i8x32, codes))


Q8 = Activations("q8", Quantised, ((np.int8, SPAN), (np.float32, 1)), quantise)


class Biased(NamedTuple):
    q: np.ndarray
    d: np.ndarray
    bias: np.ndarray  # int32, for each group of values: -zero * their sum


@cache
def biased(zero: int, group: int, units: tuple[int, ...] = (1,), exact: bool = False) -> Activations:
    """For unsigned codes: sum((code - zero) * q) is sum(code * q) plus a bias that all rows share.

    A kernel's sums may come out too large by a power of two, which differs between the spans of a block.
    `units` gives these. The bias is that much larger and the scale that much smaller, so no bit changes.
    With `exact`, a scale beyond f16's range is infinite, as ggml's is.
    """
    groups, group_bytes, group_ints = SPAN // group, Vec("i8", group), Vec("i32", group)
    spans, zeros, shrink = len(units), zero * np.array(units, np.int32), 1 / np.array(units, np.float32)

    @jit
    def prepare(x: np.ndarray, into: Biased) -> None:
        for span in range(len(into.d)):
            codes, scale = quantise_span(x, span, exact)
            into.d[span] = scale * shrink[span % spans]
            store(into.q, SPAN * span, convert(i8x32, codes))
            for part in unrolled(groups):
                q = convert(group_ints, load(group_bytes, into.q, SPAN * span + group * part))
                into.bias[groups * span + part] = -zeros[span % spans] * sum_lanes(q)

    fields = (np.int8, SPAN * spans), (np.float32, spans), (np.int32, groups * spans)
    return Activations(f"q8, sums of {group}", Biased, fields, prepare, SPAN * spans)
