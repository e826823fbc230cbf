"""ggml's x86 float order, with a lane for each row.

ggml keeps eight sums for a row, one for each group of four values in 32, and folds them at the end. These
kernels keep the same eight, each as a vector over the tile's rows, so the bits are the same.
"""

import numpy as np

from bankml_kernels.activations import Biased
from bankml_kernels.blocks import SPAN
from bankml_kernels.formats.q2_0 import Q2_0
from bankml_kernels.formats.record import Coded
from bankml_kernels.matmul.interleaved import GROUPS, byte_dot
from bankml_kernels.matmul.kernel import GGML_ORDER, Kernel
from bankml_kernels.matmul.schedule import Schedule, streamed_matvec
from bankml_kernels.runtime.cpu import InstructionSet
from bankml_kernels.runtime.jit import inline
from bankml_kernels.simd import (
    Vec,
    Vectors,
    convert,
    fma,
    load,
    load_repeated,
    unrolled,
    vectors,
)


def ordered(format: Coded, isa: InstructionSet, schedule: Schedule) -> Kernel:
    """For the formats where ggml multiplies the two scales first: Q2_0 and Q8_0."""
    rows, dot = isa.rows, byte_dot(format, isa)
    read_word, codes_of, start, add, finish = dot.word, dot.codes, dot.start, dot.add, dot.finish
    ints, floats, halves = Vec("i32", rows), Vec("f32", rows), Vec("f16", rows)
    spans = format.spans
    chains = 2 if format == Q2_0 else 1  # there, even and odd blocks have eight sums each

    @inline
    def add_block(
        weights: np.ndarray, at: int, x: Biased, block: int, _: int, sums: Vectors, slot: int
    ) -> None:
        scales = vectors(floats, spans)
        for span in unrolled(spans):
            d = load_repeated(floats, x.d, spans * block + span, 4)
            scales[span] = convert(floats, load(halves, weights, at)) * d
        for group in unrolled(GROUPS):
            row = slot + GROUPS * (block & chains - 1) + group
            total, word = sums[row], read_word(weights, at, group)
            for span in unrolled(spans):
                index = GROUPS * (spans * block + span) + group
                bias, q = load_repeated(ints, x.bias, index, 4), load_repeated(ints, x.q, 4 * index, 4)
                exact = finish(add(start(bias), codes_of(word, span), q), bias)
                total = fma(scales[span], convert(floats, exact), total)
            sums[row] = total

    return Kernel(
        name=f"ordered_{isa.name}",
        format=format.name,
        matvec=streamed_matvec(add_block, rows, rows * format.block_bytes, schedule, chains * GROUPS),
        pack=dot.pack,
        tile_rows=rows,
        activations=dot.activations(SPAN // GROUPS, exact=True),
        features=isa.features,
        order=GGML_ORDER,
    )
