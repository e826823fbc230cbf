"""Q4_0: 32 weights in 18 bytes. Low nibbles are the first 16 and high ones the rest: (code - 8) * scale."""

import numpy as np

from bankml_kernels.activations import Quantised
from bankml_kernels.blocks import SCALE_BYTES, SPAN, read_scale
from bankml_kernels.formats.q4_0 import Q4_0
from bankml_kernels.matmul.interleaved import interleaved
from bankml_kernels.matmul.kernel import GENERIC_ORDER, Kernel
from bankml_kernels.matmul.schedule import COMPUTE_HEAVY, MEMORY_HEAVY, WIDE
from bankml_kernels.runtime.cpu import AVX2, AVX512, AVX512BW, AVXVNNI, DOTPROD, I8MM
from bankml_kernels.runtime.jit import jit
from bankml_kernels.simd import fma

BLOCK_BYTES = Q4_0.block_bytes


@jit
def reference(blocks: np.ndarray, x: Quantised, out: np.ndarray) -> None:
    for row in range(len(out)):
        total = np.float32(0)
        for block in range(len(x.d)):
            exact = 0
            for i in range(SPAN):
                code = blocks[row, BLOCK_BYTES * block + SCALE_BYTES + i % 16] >> 4 * (i // 16) & 15
                exact += (code - 8) * x.q[SPAN * block + i]
            total = fma(np.float32(exact) * read_scale(blocks, row, BLOCK_BYTES * block), x.d[block], total)
        out[row] = total


LADDER = (
    Kernel("reference", Q4_0.name, reference, order=GENERIC_ORDER),
    interleaved(Q4_0, DOTPROD, MEMORY_HEAVY),
    interleaved(Q4_0, I8MM, MEMORY_HEAVY),
    interleaved(Q4_0, AVX2, WIDE),
    interleaved(Q4_0, AVXVNNI, WIDE),
    interleaved(Q4_0, AVX512BW, COMPUTE_HEAVY),
    interleaved(Q4_0, AVX512, COMPUTE_HEAVY),
)
