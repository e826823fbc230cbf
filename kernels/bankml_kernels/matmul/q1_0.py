"""Q1_0: 128 weights in 18 bytes. A set bit is +scale and a clear one is -scale."""

from typing import NamedTuple

import numpy as np

from bankml_kernels.activations import Activations, Quantised, quantise_span
from bankml_kernels.blocks import SCALE_BYTES, SPAN, read_scale
from bankml_kernels.formats.q1_0 import Q1_0
from bankml_kernels.matmul.interleaved import GROUPS, interleaved
from bankml_kernels.matmul.kernel import GENERIC_ORDER, GGML_ORDER, Kernel
from bankml_kernels.matmul.lookup import (
    TABLE_BYTES,
    Tables,
    lookup,
    nibble_weights,
    row_order,
    table_activations,
    widener,
)
from bankml_kernels.matmul.permute import PERMUTE
from bankml_kernels.matmul.repack import pack_bytes, pack_words
from bankml_kernels.matmul.schedule import COMPUTE_HEAVY, Schedule, streamed_matvec
from bankml_kernels.matmul.shared_tables import with_shared_tables
from bankml_kernels.runtime.cpu import ANY_AVX512, AVX2, AVX512, DOTPROD, I8MM
from bankml_kernels.runtime.jit import inline, jit
from bankml_kernels.simd import (
    Vector,
    Vectors,
    bitcast,
    concat,
    convert,
    fma,
    interleave,
    load,
    load_repeated,
    lookup_bytes,
    lookup_floats,
    scratch,
    splat,
    store,
    unrolled,
)
from bankml_kernels.simd.shapes import f16x32, f32x16, f32x32, i8x32, i16x16, u32x16

BLOCK_BYTES, SPANS = Q1_0.block_bytes, Q1_0.spans
ROWS = 32  # in a tile of either ordered kernel


@jit
def reference(blocks: np.ndarray, x: Quantised, out: np.ndarray) -> None:
    for row in range(len(out)):
        total = np.float32(0)
        for block in range(len(x.d) // SPANS):
            unscaled = np.float32(0)
            for span in range(SPANS * block, SPANS * (block + 1)):
                exact = 0
                for i in range(SPAN * span, SPAN * (span + 1)):
                    bit = blocks[row, BLOCK_BYTES * block + SCALE_BYTES + i % 128 // 8] >> i % 8 & 1
                    exact += (2 * bit - 1) * x.q[i]
                unscaled += x.d[span] * np.float32(exact)
            total = fma(read_scale(blocks, row, BLOCK_BYTES * block), unscaled, total)
        out[row] = total


# One of ggml's eight sums takes four weights at a time. That is a nibble, so it is one lookup.


@inline
def _split_into_bytes(sums: Vector, nibble: int) -> tuple[Vector, Vector]:
    return sums, sums >> 8


_widen = widener(ROWS)


@inline
def _add_by_bytes(
    weights: np.ndarray, at: int, x: Tables, block: int, _: int, sums: Vectors, slot: int
) -> None:
    scales = convert(f32x32, load(f16x32, weights, at))
    for byte in range(GROUPS // 2):
        for nibble in unrolled(2):
            group, unscaled = 2 * byte + nibble, splat(f32x32, -0.0)
            for span in unrolled(SPANS):
                packed = load(i16x16, weights, at + ROWS * (SCALE_BYTES + 4 * span + byte))
                codes = bitcast(i8x32, packed >> 4 * nibble) & 15
                table = TABLE_BYTES * (GROUPS * (SPANS * block + span) + group)
                low = lookup_bytes(load_repeated(i8x32, x.tables, table, 16), codes)
                high = lookup_bytes(load_repeated(i8x32, x.tables, table + 16, 16), codes)
                d = load_repeated(f32x32, x.d, SPANS * block + span, 4)
                unscaled = fma(d, _widen(*interleave(low, high)), unscaled)
            sums[slot + group] = fma(scales, unscaled, sums[slot + group])


class ScaledTables(NamedTuple):
    tables: np.ndarray  # float32: for each four values, their 16 signed sums times their scale


_SIGNS = nibble_weights(Q1_0).astype(np.float32)


@jit
def _scaled_tables(x: np.ndarray, into: ScaledTables) -> None:
    """An f16 times a sum below 512 is exact in float32, so adding an entry rounds as ggml's fma does."""
    q = scratch(f32x32, 1)
    for span in range(len(x) // SPAN):
        values, scale = quantise_span(x, span, True)
        store(q, 0, convert(f32x32, values))
        for group in range(GROUPS):
            sums = splat(f32x16, 0)
            for i in unrolled(4):
                sums = fma(load(f32x16, _SIGNS, (i, 0)), load_repeated(f32x16, q, 4 * group + i, 4), sums)
            store(into.tables, 16 * (GROUPS * span + group), sums * scale)


@inline
def _add_by_floats(
    weights: np.ndarray, at: int, x: ScaledTables, block: int, _: int, sums: Vectors, slot: int
) -> None:
    scales = convert(f32x32, load(f16x32, weights, at))
    for group in unrolled(GROUPS):
        unscaled = splat(f32x32, -0.0)
        for span in unrolled(SPANS):
            table = load(f32x16, x.tables, 16 * (GROUPS * (SPANS * block + span) + group))
            codes = at + ROWS * (SCALE_BYTES + 4 * span)
            front = lookup_floats(table, load(u32x16, weights, codes) >> 4 * group)
            back = lookup_floats(table, load(u32x16, weights, codes + 64) >> 4 * group)
            unscaled += concat(front, back)
        sums[slot + group] = fma(scales, unscaled, sums[slot + group])


LADDER = (
    Kernel("reference", Q1_0.name, reference, order=GENERIC_ORDER),
    interleaved(Q1_0, DOTPROD, COMPUTE_HEAVY),
    interleaved(Q1_0, I8MM, COMPUTE_HEAVY),
    interleaved(Q1_0, AVX2, COMPUTE_HEAVY),
    Kernel(
        name="ordered_avx2",
        format=Q1_0.name,
        matvec=streamed_matvec(_add_by_bytes, ROWS, ROWS * BLOCK_BYTES, COMPUTE_HEAVY, GROUPS),
        pack=pack_bytes(Q1_0, row_order(ROWS)),
        tile_rows=ROWS,
        activations=table_activations("Q1_0 tables of words", Q1_0, _split_into_bytes, exact=True),
        features=AVX2.features,
        order=GGML_ORDER,
    ),
    with_shared_tables(lookup(Q1_0, AVX2, COMPUTE_HEAVY)),
    Kernel(
        name="ordered_avx512",
        format=Q1_0.name,
        matvec=streamed_matvec(_add_by_floats, ROWS, ROWS * BLOCK_BYTES, COMPUTE_HEAVY, GROUPS),
        pack=pack_words(Q1_0, ROWS, spread=False),
        tile_rows=ROWS,
        activations=Activations(
            "Q1_0 tables of floats", ScaledTables, ((np.float32, 16 * GROUPS),), _scaled_tables
        ),
        features=ANY_AVX512.features,
        order=GGML_ORDER,
    ),
    lookup(Q1_0, ANY_AVX512, Schedule(1, 3072)),
    interleaved(Q1_0, AVX512, COMPUTE_HEAVY),
    PERMUTE,
)
