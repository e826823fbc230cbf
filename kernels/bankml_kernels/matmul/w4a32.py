"""KleidiAI's W4A32 recipe, on Q4_0 weights: a token is quantised as a whole, to asymmetric int8.

That spares the kernel a multiplication in every block, and costs accuracy, since one outlier coarsens the
whole token. So these kernels run only when asked for. KleidiAI rounds weight scales to bf16; these keep f16.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from bankml_kernels.activations import Activations
from bankml_kernels.blocks import SCALE_BYTES, SPAN, read_scale
from bankml_kernels.formats.q4_0 import Q4_0
from bankml_kernels.matmul.interleaved import interleaved
from bankml_kernels.matmul.kernel import Kernel
from bankml_kernels.matmul.repack import packer, word_filler
from bankml_kernels.matmul.schedule import MEMORY_HEAVY, WIDE
from bankml_kernels.runtime.cpu import AVX2, AVX512, AVX512BW, AVXVNNI, DOTPROD, I8MM, InstructionSet
from bankml_kernels.runtime.jit import inline, jit
from bankml_kernels.runtime.program import Split, Step
from bankml_kernels.simd import (
    Vec,
    absolute,
    convert,
    fma,
    load,
    load_repeated,
    max_lanes,
    maximum,
    select,
    splat,
    store,
    sum_lanes,
)
from bankml_kernels.simd.records import row_of
from bankml_kernels.simd.shapes import f32x1, f32x32, i8x32, i32x16, i32x32, u8x16

NAME, SCHEME, BLOCK_BYTES, ZERO = "w4a32", "QA8DX", Q4_0.block_bytes, Q4_0.zero
_LOWEST, _HIGHEST = np.float32(-128), np.float32(127)
_NARROWEST_RANGE = np.float32(1e-30)  # below about this, 255 over the range is infinite
_JUST_UNDER_HALF = np.nextafter(np.float32(0.5), np.float32(0))
_SUM_BYTES = 4


class Asymmetric(NamedTuple):
    """A value is (q + offset) * d."""

    q: np.ndarray
    bias: np.ndarray  # int32, for each 32 values: -8 * their sum
    d: np.ndarray  # float32, one for the token
    offset: np.ndarray  # likewise


@dataclass(frozen=True)
class TokenActivations(Activations):
    """`prepare` sees whole tokens, as (tokens, values)."""

    def step(self, x: np.ndarray, prepared: Any, label: Any = None) -> Step:
        return Step(self.prepare, (Split(x), self.record(*map(Split, prepared))), label=label)


@inline
def _factor_and_zero(x: np.ndarray) -> tuple[np.float32, np.float32]:
    """The range always holds zero, which gets a code of its own."""
    highs, lows = splat(f32x32, 0), splat(f32x32, 0)
    for i in range(0, len(x), SPAN):
        highs, lows = maximum(load(f32x32, x, i), highs), maximum(0 - load(f32x32, x, i), lows)
    high, low = max_lanes(highs), -max_lanes(lows)
    factor = (_HIGHEST - _LOWEST) / (high - low) if high - low > _NARROWEST_RANGE else np.float32(1)
    high, low = high * factor, low * factor
    zero = _LOWEST - low if (_LOWEST + low) + (_HIGHEST + high) > 0 else _HIGHEST - high
    return factor, np.rint(min(max(zero, _LOWEST), _HIGHEST))


@jit
def _quantise(x: np.ndarray, into: Asymmetric) -> None:
    for token in range(len(x)):
        factor, zero = _factor_and_zero(x[token])
        into.d[token, 0], into.offset[token, 0] = np.float32(1) / factor, -zero
        for span in range(into.bias.shape[1]):
            scaled = load(f32x32, x, (token, SPAN * span)) * factor
            scaled = select(absolute(scaled) < 256, scaled, splat(f32x32, 0))  # NaN has no integer
            sizes = convert(i32x32, absolute(scaled) + _JUST_UNDER_HALF)  # ties go away from zero
            codes = select(scaled < 0, 0 - sizes, sizes) + np.int32(zero)
            codes = maximum(select(codes > 127, splat(i32x32, 127), codes), splat(i32x32, -128))
            store(into.q, (token, SPAN * span), convert(i8x32, codes))
            into.bias[token, span] = -ZERO * sum_lanes(codes)


_FIELDS = (np.int8, SPAN), (np.int32, 1), (np.float32, 0), (np.float32, 0)
ASYMMETRIC = TokenActivations(
    "asymmetric int8, a scale a token", Asymmetric, _FIELDS, _quantise, scheme=SCHEME
)


@jit
def reference(blocks: np.ndarray, x: Asymmetric, out: np.ndarray) -> None:
    for row in range(len(out)):
        total = np.float32(0)
        for block in range(len(x.bias)):
            exact = 0
            for i in range(SPAN):
                code = blocks[row, BLOCK_BYTES * block + SCALE_BYTES + i % 16] >> 4 * (i // 16) & 15
                exact += (code - ZERO) * (x.q[SPAN * block + i] + np.int32(x.offset[0]))
            total += np.float32(exact) * read_scale(blocks, row, BLOCK_BYTES * block)
        out[row] = total * x.d[0]


@jit
def _write_row_sums(blocks: np.ndarray, tiles: np.ndarray) -> None:
    rows = len(blocks) // max(1, len(tiles))
    for row in range(len(blocks)):
        total = 0.0
        for at in range(0, blocks.shape[1], BLOCK_BYTES):
            codes = convert(i32x16, load(u8x16, blocks, (row, at + SCALE_BYTES)))
            total += (sum_lanes((codes & 15) + (codes >> 4)) - ZERO * SPAN) * read_scale(blocks, row, at)
        store(tiles, (row // rows, rows * blocks.shape[1] + _SUM_BYTES * (row % rows)), splat(f32x1, total))


def _tuned(isa: InstructionSet) -> Kernel:
    """A tile ends with the sums of its rows' weights, which is all that the token's offset has to meet."""
    inner = interleaved(Q4_0, isa, WIDE if isa in (AVX2, AVXVNNI) else MEMORY_HEAVY, scaled=False)
    rows, inner_matvec, inner_matmul = inner.tile_rows, inner.matvec, inner.matmul
    floats, fill_codes = Vec("f32", rows), word_filler(Q4_0, rows, False, 0)
    assert inner_matmul is not None

    def fill(blocks: np.ndarray, tiles: np.ndarray) -> None:
        fill_codes(blocks, tiles)
        _write_row_sums(blocks, tiles)

    @inline
    def finish(weights: np.ndarray, x: Asymmetric, out: np.ndarray) -> None:
        offset = load_repeated(floats, x.offset, 0, 4)
        for tile in range(len(weights)):
            row_sums = load(floats, weights, (tile, weights.shape[1] - _SUM_BYTES * rows))
            store(out, rows * tile, fma(row_sums, offset, load(floats, out, rows * tile)) * x.d[0])

    @jit
    def matvec(weights: np.ndarray, x: Asymmetric, out: np.ndarray) -> None:
        inner_matvec(weights, x, out)
        finish(weights, x, out)

    @jit
    def matmul(weights: np.ndarray, x: Asymmetric, out: np.ndarray) -> None:
        inner_matmul(weights, x, out)
        for token in range(len(out)):
            finish(weights, row_of(x, token), row_of(out, token))

    pack = packer(fill, rows, lambda nbytes: nbytes + _SUM_BYTES)
    return replace(
        inner, name=f"{NAME}_{isa.name}", matvec=matvec, matmul=matmul, pack=pack, activations=ASYMMETRIC
    )


LADDER = (
    Kernel(f"{NAME}_reference", Q4_0.name, reference, activations=ASYMMETRIC, order="KleidiAI's reference"),
    *map(_tuned, (DOTPROD, I8MM, AVX2, AVXVNNI, AVX512BW, AVX512)),
)
