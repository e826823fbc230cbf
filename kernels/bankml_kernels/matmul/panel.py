"""A prompt's weights, unpacked once for many tokens: an operand for each, then scales, mins and floats."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bankml_kernels.blocks import SPAN
from bankml_kernels.formats.record import Coded
from bankml_kernels.matmul.dot import QUAD
from bankml_kernels.matmul.unpack import Operands, State, Sums
from bankml_kernels.runtime.cpu import InstructionSet
from bankml_kernels.runtime.jit import inline
from bankml_kernels.simd import Vec, Vector, Vectors, bitcast, unrolled, vectors


class Shape(NamedTuple):
    """A block is chunks, a chunk is steps, and a step is runs. Steps are what a prompt's loop repeats."""

    format: Coded
    isa: InstructionSet
    sums: Sums
    block_bytes: int  # of a tile

    @property
    def chunks(self) -> int:
        return self.format.block_weights // self.sums.chunk

    @property
    def steps(self) -> int:
        return max(1, self.sums.chunk // max(SPAN, self.sums.run))

    @property
    def runs(self) -> int:
        return self.sums.chunk // self.steps // self.sums.run

    @property
    def min_pairs(self) -> int:
        """In a chunk."""
        return -(-self.sums.chunk // self.sums.group // 2) * self.format.has_mins

    @property
    def is_wide(self) -> bool:
        """Two digits cost as much as 16-bit products, and those can take in their scales where they fit."""
        bits, _, _, step, offset = self.format.scales
        largest = max(-offset, step * (2**bits - 1) + offset) * max(map(abs, self.format.levels))
        return self.sums.digits == 2 and largest < 2**15


class Panel(NamedTuple):
    size: int  # in vectors, of a block
    fill: Callable[..., None]  # (weights, at, vectors, first)
    operands: Operands  # from those vectors


def panel_of(shape: Shape, tile: Operands) -> Panel:
    format, chunks, pairs = shape.format, shape.chunks, shape.min_pairs
    read_mins, read_factor, start, places = tile.mins, tile.factor, tile.start, tile.places
    runs = format.block_weights // shape.sums.run
    scales_at = (1 + shape.is_wide) * format.block_weights // QUAD
    mins_at, factors, words = scales_at + runs, 1 + format.has_mins, Vec("u32", shape.isa.rows)
    factors_at = mins_at + chunks * pairs
    fill_run = _wide_filler(shape, tile) if shape.is_wide else _run_filler(shape, tile, scales_at)

    @inline
    def fill(weights: np.ndarray, at: int, panel: Vectors, first: int) -> None:
        state = State(vectors(words, 2), vectors(words, places))
        start(weights, at, state)
        for run in unrolled(runs):
            fill_run(weights, at, run, state, panel, first)
        for chunk in unrolled(chunks):
            for pair in unrolled(pairs):
                panel[first + mins_at + pairs * chunk + pair] = read_mins(weights, at, chunk, pair)
            for which in unrolled(factors):
                panel[first + factors_at + factors * chunk + which] = read_factor(weights, at, chunk, which)

    def reader(place: int) -> Callable[..., Vector]:
        @inline
        def read(panel: Vectors, first: int, index: int, _: Any) -> Vector:
            return panel[first + place + index]

        return read

    def chunk_reader(place: int, width: int) -> Callable[..., Vector]:
        @inline
        def read(panel: Vectors, first: int, chunk: int, index: int) -> Vector:
            return panel[first + place + width * chunk + index]

        return read

    operands = tile._replace(
        codes=reader(0),
        scale=reader(scales_at) if format.scales.bits else tile.scale,  # a constant must stay one
        mins=chunk_reader(mins_at, pairs),
        factor=chunk_reader(factors_at, factors),
    )
    return Panel(factors_at + factors * chunks, fill, operands)


def _run_filler(shape: Shape, tile: Operands, scales_at: int) -> Callable[..., None]:
    read_codes, read_scale, quads = tile.codes, tile.scale, shape.sums.run // QUAD

    @inline
    def fill(weights: np.ndarray, at: int, run: int, state: State, panel: Vectors, first: int) -> None:
        for i in unrolled(quads):
            panel[first + quads * run + i] = read_codes(weights, at, quads * run + i, state)
        panel[first + scales_at + run] = read_scale(weights, at, run, state)

    return fill


def _wide_filler(shape: Shape, tile: Operands) -> Callable[..., None]:
    """A quad becomes two vectors: of its first and third weights, and of its second and fourth."""
    ints, shorts = Vec("i32", shape.isa.rows), Vec("u16", 2 * shape.isa.rows)
    read_codes, read_scale, zero, quads = tile.codes, tile.scale, shape.sums.zero, shape.sums.run // QUAD

    @inline
    def fill(weights: np.ndarray, at: int, run: int, state: State, panel: Vectors, first: int) -> None:
        scale = bitcast(shorts, read_scale(weights, at, run, state))
        for i in unrolled(quads):
            quad = quads * run + i
            operands = bitcast(shorts, read_codes(weights, at, quad, state))
            panel[first + 2 * quad] = bitcast(ints, ((operands & 255) - zero) * scale)
            panel[first + 2 * quad + 1] = bitcast(ints, ((operands >> 8) - zero) * scale)

    return fill
