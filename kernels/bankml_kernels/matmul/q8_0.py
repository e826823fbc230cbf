"""Q8_0: 32 weights in 34 bytes. A weight is its signed byte times the scale."""

import numpy as np

from bankml_kernels.activations import Quantised
from bankml_kernels.blocks import SCALE_BYTES, SPAN, read_scale
from bankml_kernels.formats.q8_0 import Q8_0
from bankml_kernels.matmul.interleaved import interleaved
from bankml_kernels.matmul.kernel import GENERIC_ORDER, Kernel
from bankml_kernels.matmul.ordered import ordered
from bankml_kernels.matmul.schedule import MEMORY_HEAVY, WIDE
from bankml_kernels.runtime.cpu import AVX2, AVX512, AVX512BW, AVXVNNI, DOTPROD, I8MM
from bankml_kernels.runtime.jit import jit
from bankml_kernels.simd import fma

BLOCK_BYTES = Q8_0.block_bytes


@jit
def reference(blocks: np.ndarray, x: Quantised, out: np.ndarray) -> None:
    for row in range(len(out)):
        total = np.float32(0)
        for block in range(len(x.d)):
            exact = 0
            for i in range(SPAN):
                exact += np.int8(blocks[row, BLOCK_BYTES * block + SCALE_BYTES + i]) * x.q[SPAN * block + i]
            total = fma(np.float32(exact), read_scale(blocks, row, BLOCK_BYTES * block) * x.d[block], total)
        out[row] = total


LADDER = (
    Kernel("reference", Q8_0.name, reference, order=GENERIC_ORDER),
    interleaved(Q8_0, DOTPROD, MEMORY_HEAVY),
    interleaved(Q8_0, I8MM, MEMORY_HEAVY),
    ordered(Q8_0, AVX2, MEMORY_HEAVY),
    interleaved(Q8_0, AVX2, WIDE),
    ordered(Q8_0, AVXVNNI, MEMORY_HEAVY),
    interleaved(Q8_0, AVXVNNI, WIDE),
    ordered(Q8_0, AVX512BW, MEMORY_HEAVY),
    interleaved(Q8_0, AVX512BW, MEMORY_HEAVY),
    ordered(Q8_0, AVX512, MEMORY_HEAVY),
    interleaved(Q8_0, AVX512, MEMORY_HEAVY),
)
