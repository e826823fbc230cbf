"""Any record in plain loops, on the file's own blocks. The float sums are those of ggml's portable K-quants,
or for 32 activations at a time, of its Q4_1 and Q5_1."""

from math import gcd
from typing import Any

import numpy as np

from bankml_kernels.activations import Q8
from bankml_kernels.blocks import SPAN
from bankml_kernels.formats.decoding import terms
from bankml_kernels.formats.record import SUPERBLOCK, Coded
from bankml_kernels.matmul.kernel import Kernel
from bankml_kernels.matmul.summed import Q8_1, Q8_K
from bankml_kernels.runtime.jit import jit
from bankml_kernels.simd import scratch, splat, store
from bankml_kernels.simd.shapes import f32x8, i32x8


def reference(format: Coded) -> Kernel:
    level, scale, minimum, d, dmin = terms(format)
    weights, nbytes, is_q8_1 = format.block_weights, format.block_bytes, format.activations == "Q8_1"
    chunk = gcd(format.d.span, SPAN)

    @jit
    def by_spans(blocks: np.ndarray, x: Any, out: np.ndarray) -> None:
        for row in range(len(out)):
            total = np.float32(0)
            for start in range(0, len(x.q), chunk):
                block, first = blocks[row, nbytes * (start // weights) :], start % weights
                exact = mins = 0
                for i in range(chunk):
                    exact += scale(block, first + i) * level(block, first + i) * x.q[start + i]
                    mins += minimum(block, first + i) * x.q[start + i]
                summed = x.s[start // SPAN] if is_q8_1 else x.d[start // SPAN] * np.float32(mins)
                total += (
                    d(block, first) * x.d[start // SPAN] * np.float32(exact) - dmin(block, first) * summed
                )
            out[row] = total

    @jit
    def by_superblocks(blocks: np.ndarray, x: Any, out: np.ndarray) -> None:
        exact, sums = scratch(i32x8, 1), scratch(f32x8, 1)  # ggml keeps a sum for every eighth weight
        for row in range(len(out)):
            total = np.float32(0)
            store(sums, 0, splat(f32x8, 0))
            for index in range(len(x.d)):
                start, mins = SUPERBLOCK * index, 0
                block, first = blocks[row, nbytes * (start // weights) :], start % weights
                store(exact, 0, splat(i32x8, 0))
                for i in range(SUPERBLOCK):
                    exact[0, i % 8] += scale(block, first + i) * level(block, first + i) * x.q[start + i]
                    mins += minimum(block, first + i) * x.q[start + i]
                for lane in range(8):
                    sums[0, lane] += d(block, first) * x.d[index] * np.float32(exact[0, lane])
                total -= dmin(block, first) * x.d[index] * np.float32(mins)
            for lane in range(8):
                total += sums[0, lane]
            out[row] = total

    if format.activations == "Q8_K":
        return Kernel("reference", format.name, by_superblocks, activations=Q8_K, order="eight sums a row")
    return Kernel(
        "reference", format.name, by_spans, activations=Q8_1 if is_q8_1 else Q8, order="one sum a row"
    )
