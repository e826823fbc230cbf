"""F32, F16 and BF16, times float32 activations. ggml rounds those to the weights' format, as bf16.py does."""

import functools
from collections.abc import Callable

import numpy as np

from bankml_kernels.activations import FLOAT32, Floats
from bankml_kernels.formats.record import Plain
from bankml_kernels.matmul import bf16
from bankml_kernels.matmul.kernel import Kernel
from bankml_kernels.matmul.repack import packer
from bankml_kernels.matmul.schedule import grouped_matmul, tile_product
from bankml_kernels.runtime.cpu import ANY_AVX512, AVX2, NEON, InstructionSet
from bankml_kernels.runtime.jit import inline, jit
from bankml_kernels.simd import (
    Vec,
    Vector,
    Vectors,
    bitcast,
    convert,
    fma,
    load,
    load_repeated,
    store,
    sum_lanes,
    unrolled,
    vectors,
)

_STREAMS = 4


def _reader(format: Plain, lanes: int) -> Callable[..., Vector]:
    floats, halves, words, shorts = (Vec(element, lanes) for element in ("f32", "f16", "u32", "u16"))
    is_half, is_brain = format.dtype == "float16", format.dtype == "bfloat16"

    @inline
    def read(weights: np.ndarray, at: int) -> Vector:
        if is_half:
            return convert(floats, load(halves, weights, at))
        if is_brain:
            return bitcast(floats, convert(words, load(shorts, weights, at)) << 16)
        return load(floats, weights, at)

    return read


def _reference(format: Plain) -> Kernel:
    read, width = _reader(format, 1), format.block_bytes

    @jit
    def matvec(weights: np.ndarray, x: Floats, out: np.ndarray) -> None:
        cols = len(x.values)
        for row in range(len(out)):
            total = 0.0
            for col in range(cols):
                total += sum_lanes(read(weights, width * (row * cols + col))) * x.values[col]
            out[row] = total

    return Kernel("reference", format.name, matvec, activations=FLOAT32, order="one float64 sum a row")


def _column_adder(format: Plain, rows: int, tokens: int) -> Callable[..., None]:
    read, floats = _reader(format, rows), Vec("f32", rows)

    @inline
    def add_column(
        weights: np.ndarray, at: int, x: Floats, col: int, cols: int, sums: Vectors, slot: int
    ) -> None:
        column = read(weights, at)
        for token in unrolled(tokens):
            value = load_repeated(floats, x.values, col + token * cols, 4)
            sums[slot + token] = fma(column, value, sums[slot + token])

    return add_column


def _interleaved(format: Plain, isa: InstructionSet) -> Kernel:
    rows, width = isa.rows, format.block_bytes
    weight, floats, adder = Vec("u8", width), Vec("f32", rows), functools.partial(_column_adder, format, rows)
    add_column = adder(1)
    product = functools.partial(tile_product, adder, rows, rows * width, once=isa == AVX2)

    @jit
    def fill(blocks: np.ndarray, tiles: np.ndarray) -> None:
        for tile in range(len(tiles)):
            for at in range(0, blocks.shape[1], width):
                for row in unrolled(rows):
                    store(
                        tiles, (tile, rows * at + width * row), load(weight, blocks, (tile * rows + row, at))
                    )

    @jit
    def matvec(weights: np.ndarray, x: Floats, out: np.ndarray) -> None:
        """A column is so little work that the streams' sums must stay in registers. So there are always
        as many streams, and the last tile is done again where too few are left."""
        cols, last = len(x.values), len(weights) - 1
        apart = last // _STREAMS + 1
        for first in range(apart):
            sums = vectors(floats, _STREAMS)
            for col in range(cols):
                for stream in unrolled(_STREAMS):
                    at = (min(first + apart * stream, last) * cols + col) * rows * width
                    add_column(weights, at, x, col, cols, sums, stream)
            for stream in unrolled(_STREAMS):
                store(out, rows * min(first + apart * stream, last), sums[stream])

    return Kernel(
        name=f"interleaved_{isa.name}",
        format=format.name,
        matvec=matvec,
        matmul=grouped_matmul(product, together=6),
        pack=packer(fill, rows),
        tile_rows=rows,
        activations=FLOAT32,
        features=isa.features,
        order="one sum a row, column by column",
    )


def ladder(format: Plain) -> tuple[Kernel, ...]:
    rungs = _reference(format), *(_interleaved(format, isa) for isa in (NEON, AVX2, ANY_AVX512))
    return (*rungs, bf16.PAIRED) if format == bf16.BF16 else rungs
