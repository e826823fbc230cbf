"""Attention's two products on a tile of a quantised cache. Codes become floats only in registers.

The scales stay out of the inner loop: a key's multiplies its block's sum, and a value's its cell's weight.
"""

from collections.abc import Callable

import numpy as np

from bankml_kernels.ops.cache import FLOATS, HALVES, STRIP, TILE
from bankml_kernels.ops.quantised_cache import BLOCK, CODES, INTS, code_bytes
from bankml_kernels.runtime.jit import inline
from bankml_kernels.simd import (
    Vec,
    Vector,
    convert,
    fma,
    load,
    load_repeated,
    prefetch,
    scratch,
    store,
    unrolled,
    vectors,
)

_LINE_BYTES = 64


def _term_reader(bits: int) -> Callable[..., Vector]:
    @inline
    def read(tile: np.ndarray, at: int, odd: int) -> Vector:
        codes = convert(INTS, load(CODES, tile, at))
        if bits == 8:
            return convert(FLOATS, codes)
        return convert(FLOATS, codes >> 4 if odd else codes << 28 >> 28)

    return read


def scores_product(bits: int, rows: int, strips: int, head_size: int) -> Callable[..., None]:
    """As `online_softmax.product`, for all of a head's dimensions."""
    read, each, scales, registers = _term_reader(bits), 8 // bits, code_bytes(bits, head_size), rows * strips

    @inline
    def add_scores(
        a: np.ndarray, b: np.ndarray, c: np.ndarray, start: int, end: int, columns: int, upcoming: np.ndarray
    ) -> None:
        for at in range(scales, len(upcoming), _LINE_BYTES):
            prefetch(upcoming, at)
        for column in range(0, columns, strips * STRIP):
            for block in range(head_size // BLOCK):
                sums = vectors(FLOATS, registers)
                for byte in range(block * BLOCK // each, (block + 1) * BLOCK // each):
                    prefetch(upcoming, column * head_size // each + byte * strips * STRIP)
                    for strip in unrolled(strips):
                        at = (column + strip * STRIP) * head_size // each + byte * STRIP
                        for odd in unrolled(each):
                            right = read(b, at, odd)
                            for row in unrolled(rows):
                                left = load_repeated(FLOATS, a, (row, byte * each + odd), 4)
                                sums[strip * rows + row] = fma(left, right, sums[strip * rows + row])
                for i in unrolled(registers):
                    cell = column + i // rows * STRIP
                    scale = convert(FLOATS, load(HALVES, b, scales + 2 * (block * TILE + cell)))
                    store(c, (i % rows, cell), fma(sums[i], scale, load(FLOATS, c, (i % rows, cell))))

    return add_scores


def values_product(bits: int, rows: int, strips: int, head_size: int) -> Callable[..., None]:
    """As `online_softmax.product`, from a tile's first cell."""
    read, each, scales, registers = _term_reader(bits), 8 // bits, code_bytes(bits, head_size), rows * strips
    blocks, cells = -(-strips * STRIP // BLOCK), Vec("f32", TILE)
    weight_rows = blocks * rows

    @inline
    def add_values(
        a: np.ndarray, b: np.ndarray, c: np.ndarray, start: int, end: int, columns: int, upcoming: np.ndarray
    ) -> None:
        weights = scratch(cells, weight_rows)
        for at in range(scales, len(upcoming), _LINE_BYTES):
            prefetch(upcoming, at)
        for column in range(0, columns, strips * STRIP):
            if column % BLOCK == 0:
                for i in unrolled(weight_rows):
                    for cell in range(0, end, STRIP):
                        at = scales + 2 * ((column // BLOCK + i // rows) * TILE + cell)
                        store(
                            weights,
                            (i, cell),
                            load(FLOATS, a, (i % rows, cell)) * convert(FLOATS, load(HALVES, b, at)),
                        )
                    if end % each:  # the last byte's other cell may have any scale
                        weights[i, end] = 0
            sums = vectors(FLOATS, registers)
            for byte in range(-(-end // each)):
                prefetch(upcoming, column * TILE // each + byte * strips * STRIP)
                for strip in unrolled(strips):
                    at = (column + strip * STRIP) * TILE // each + byte * STRIP
                    for odd in unrolled(each):
                        right = read(b, at, odd)
                        for row in unrolled(rows):
                            left = load_repeated(
                                FLOATS, weights, (strip // 2 * rows + row, byte * each + odd), 4
                            )
                            sums[strip * rows + row] = fma(left, right, sums[strip * rows + row])
            for i in unrolled(registers):
                place = i % rows, column + i // rows * STRIP
                store(c, place, load(FLOATS, c, place) + sums[i])

    return add_values
