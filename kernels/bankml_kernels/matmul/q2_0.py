"""Q2_0: 64 weights in 18 bytes. A weight is (code - 1) * scale, so code 3 is +2."""

import numpy as np

from bankml_kernels.activations import Quantised
from bankml_kernels.blocks import SCALE_BYTES, SPAN, read_scale
from bankml_kernels.formats.q2_0 import Q2_0
from bankml_kernels.matmul.interleaved import interleaved
from bankml_kernels.matmul.kernel import GENERIC_ORDER, Kernel
from bankml_kernels.matmul.lookup import lookup
from bankml_kernels.matmul.ordered import ordered
from bankml_kernels.matmul.schedule import COMPUTE_HEAVY
from bankml_kernels.runtime.cpu import ANY_AVX512, AVX2, AVX512, AVX512BW, AVXVNNI, DOTPROD, I8MM
from bankml_kernels.runtime.jit import jit
from bankml_kernels.simd import fma

BLOCK_BYTES, SPANS = Q2_0.block_bytes, Q2_0.spans


@jit
def reference(blocks: np.ndarray, x: Quantised, out: np.ndarray) -> None:
    for row in range(len(out)):
        total = np.float32(0)
        for block in range(len(x.d) // SPANS):
            unscaled = np.float32(0)
            for span in range(SPANS * block, SPANS * (block + 1)):
                exact = 0
                for i in range(SPAN * span, SPAN * (span + 1)):
                    code = blocks[row, BLOCK_BYTES * block + SCALE_BYTES + i % 64 // 4] >> 2 * (i % 4) & 3
                    exact += (code - 1) * x.q[i]
                unscaled += x.d[span] * np.float32(exact)
            total = fma(read_scale(blocks, row, BLOCK_BYTES * block), unscaled, total)
        out[row] = total


LADDER = (
    Kernel("reference", Q2_0.name, reference, order=GENERIC_ORDER),
    interleaved(Q2_0, DOTPROD, COMPUTE_HEAVY),
    interleaved(Q2_0, I8MM, COMPUTE_HEAVY),
    lookup(Q2_0, AVX2, COMPUTE_HEAVY),
    ordered(Q2_0, AVX2, COMPUTE_HEAVY),
    interleaved(Q2_0, AVX2, COMPUTE_HEAVY),
    interleaved(Q2_0, AVXVNNI, COMPUTE_HEAVY),
    lookup(Q2_0, ANY_AVX512, COMPUTE_HEAVY),
    ordered(Q2_0, AVX512BW, COMPUTE_HEAVY),
    interleaved(Q2_0, AVX512BW, COMPUTE_HEAVY),
    ordered(Q2_0, AVX512, COMPUTE_HEAVY),
    interleaved(Q2_0, AVX512, COMPUTE_HEAVY),
)
