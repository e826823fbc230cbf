"""F32, F16 and BF16. As in ggml, the input is first rounded to the weights' own format."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from bankml_kernels.activations import Activations
from bankml_kernels.cpu import AVX2, AVX512, InstructionSet
from bankml_kernels.jit import inline, jit
from bankml_kernels.kernel import Kernel
from bankml_kernels.simd import (
    Vec,
    Vector,
    bitcast,
    convert,
    fma,
    load,
    load_repeated,
    scratch,
    select,
    splat,
    store,
    sum_lanes,
    unrolled,
)
from bankml_kernels.tiles import packer, prefetch_ahead, tiled_products

WEIGHT_BYTES = {"F32": 4, "F16": 2, "BF16": 2}


class Rounded(NamedTuple):
    values: np.ndarray  # float32


def _reader(format: str, lanes: int) -> Callable[..., Vector]:
    floats, halves, words, shorts = (Vec(element, lanes) for element in ("f32", "f16", "u32", "u16"))
    is_half, is_brain = format == "F16", format == "BF16"

    @inline
    def read(weights: np.ndarray, at: int) -> Vector:
        if is_half:
            return convert(floats, load(halves, weights, at))
        if is_brain:
            return bitcast(floats, convert(words, load(shorts, weights, at)) << 16)
        return load(floats, weights, at)

    return read


def _rounder(format: str, lanes: int) -> Callable[..., None]:
    floats, halves, words = (Vec(element, lanes) for element in ("f32", "f16", "u32"))
    is_half, is_brain = format == "F16", format == "BF16"

    @inline
    def round_at(x: np.ndarray, into: np.ndarray, at: int) -> None:
        values = load(floats, x, at)
        if is_half:
            values = convert(floats, convert(halves, values))
        if is_brain:
            bits = bitcast(words, values)
            values = select(
                values == values, bitcast(floats, bits + 0x7FFF + (bits >> 16 & 1) & 0xFFFF0000), values
            )
        store(into, at, values)

    return round_at


@cache
def rounded(format: str) -> Activations:
    round_eight, round_one = _rounder(format, 8), _rounder(format, 1)

    @jit
    def prepare(x: np.ndarray, into: Rounded) -> None:
        for at in range(0, len(x) - 7, 8):
            round_eight(x, into.values, at)
        for at in range(len(x) - len(x) % 8, len(x)):
            round_one(x, into.values, at)

    return Activations(format.lower(), Rounded, ((np.float32, 1),), prepare, span=1, rounding=format)


def _reference(format: str, activations: Activations) -> Kernel:
    read, width = _reader(format, 1), WEIGHT_BYTES[format]

    @jit
    def matvec(weights: np.ndarray, x: Rounded, out: np.ndarray) -> None:
        cols = len(x.values)
        for row in range(len(out)):
            total = 0.0
            for col in range(cols):
                total += sum_lanes(read(weights, width * (row * cols + col))) * x.values[col]
            out[row] = total

    return Kernel("reference", format, matvec, activations=activations, order="one float64 sum a row")


def _tile_product(format: str, rows: int, tokens: int) -> Callable[..., None]:
    read, floats, column_bytes = _reader(format, rows), Vec("f32", rows), rows * WEIGHT_BYTES[format]
    # One token alone would wait on each multiply-add for the last, so it keeps several sums.
    chains = 4 if tokens == 1 else 1
    count = tokens * chains

    @inline
    def add_column(totals: np.ndarray, chain: int, column: Vector, x: np.ndarray, at: int, cols: int) -> None:
        for token in unrolled(tokens):
            slot, value = (chains * token + chain, 0), load_repeated(floats, x, at + token * cols, 4)
            store(totals, slot, fma(column, value, load(floats, totals, slot)))

    @inline
    def product(weights: np.ndarray, tile: int, x: Rounded, first: int, out: np.ndarray, stride: int) -> None:
        cols, totals = weights.shape[1] // column_bytes, scratch(floats, count)
        for slot in unrolled(count):
            store(totals, (slot, 0), splat(floats, 0))
        for start in range(0, cols - 3, 4):
            at = (tile * cols + start) * column_bytes
            prefetch_ahead(weights, at, 4 * column_bytes)
            for i in unrolled(4):
                column = read(weights, at + i * column_bytes)
                add_column(totals, i % chains, column, x.values, first * cols + start + i, cols)
        for col in range(cols - cols % 4, cols):
            add_column(
                totals,
                0,
                read(weights, (tile * cols + col) * column_bytes),
                x.values,
                first * cols + col,
                cols,
            )
        for token in unrolled(tokens):
            total = load(floats, totals, (chains * token, 0))
            for chain in unrolled(chains - 1):
                total += load(floats, totals, (chains * token + chain + 1, 0))
            store(out, (first + token) * stride + rows * tile, total)

    return product


def _interleaved(format: str, isa: InstructionSet, activations: Activations) -> Kernel:
    rows, width, together = 2 * isa.lanes, WEIGHT_BYTES[format], 3 * isa.lanes // 4
    weight = Vec("u8", width)

    @jit
    def fill(blocks: np.ndarray, tiles: np.ndarray) -> None:
        for tile in range(len(tiles)):
            for at in range(0, blocks.shape[1], width):
                for row in unrolled(rows):
                    store(
                        tiles, (tile, rows * at + width * row), load(weight, blocks, (tile * rows + row, at))
                    )

    matvec, matmul = tiled_products(
        _tile_product(format, rows, 1), _tile_product(format, rows, together), together
    )
    return Kernel(
        name=f"interleaved_{isa.name}",
        format=format,
        matvec=matvec,
        matmul=matmul,
        pack=packer(fill, rows),
        tile_rows=rows,
        activations=activations,
        features=isa.features,
        order="four sums a row for a lone token, else one",
    )


def ladder(format: str) -> tuple[Kernel, ...]:
    activations = rounded(format)
    return _reference(format, activations), *(
        _interleaved(format, isa, activations) for isa in (AVX2, AVX512)
    )
