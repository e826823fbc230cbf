"""Attention's two products on a tile of a quantised cache. Codes become floats only in registers.

The scales stay out of the inner loop: a key's multiplies its block's sum, and a value's its cell's weight.
"""

from collections.abc import Callable

import numpy as np

from bankml_kernels.ops.cache import FLOATS, HALVES, STRIP, TILE
from bankml_kernels.ops.quantised_cache import BLOCK, CODES, INTS, code_bytes
from bankml_kernels.runtime.jit import inline
from bankml_kernels.runtime.memory import CACHE_LINE
from bankml_kernels.simd import (
    Vec,
    Vectors,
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


def _term_adder(bits: int, rows: int, strips: int, depth: int, rows_apart: int) -> Callable[..., None]:
    """For `b` in strips of `depth` terms. Each block of its columns has rows of `a` that are `rows_apart`."""
    each = 8 // bits

    @inline
    def add_terms(
        a: np.ndarray, b: np.ndarray, column: int, byte: int, sums: Vectors, upcoming: np.ndarray
    ) -> None:
        """The one or two terms that are in a byte of codes."""
        prefetch(upcoming, column * depth // each + byte * strips * STRIP)
        for strip in unrolled(strips):
            at = (column + strip * STRIP) * depth // each + byte * STRIP
            for odd in unrolled(each):
                codes = convert(INTS, load(CODES, b, at))
                if bits == 4:
                    codes = codes >> 4 if odd else codes << 28 >> 28
                right = convert(FLOATS, codes)
                for row in unrolled(rows):
                    left = load_repeated(FLOATS, a, (strip // 2 * rows_apart + row, byte * each + odd), 4)
                    sums[strip * rows + row] = fma(left, right, sums[strip * rows + row])

    return add_terms


def scores_product(bits: int, rows: int, strips: int, head_size: int) -> Callable[..., None]:
    """As `online_softmax.product`, for all of a head's dimensions."""
    add_terms = _term_adder(bits, rows, strips, head_size, rows_apart=0)
    each, scales, registers = 8 // bits, code_bytes(bits, head_size), rows * strips

    @inline
    def add_scores(
        a: np.ndarray, b: np.ndarray, c: np.ndarray, start: int, end: int, columns: int, upcoming: np.ndarray
    ) -> None:
        for at in range(scales, len(upcoming), CACHE_LINE):
            prefetch(upcoming, at)
        for column in range(0, columns, strips * STRIP):
            for block in range(head_size // BLOCK):
                sums = vectors(FLOATS, registers)
                for byte in range(block * BLOCK // each, (block + 1) * BLOCK // each):
                    add_terms(a, b, column, byte, sums, upcoming)
                for i in unrolled(registers):
                    cell = column + i // rows * STRIP
                    scale = convert(FLOATS, load(HALVES, b, scales + 2 * (block * TILE + cell)))
                    store(c, (i % rows, cell), fma(sums[i], scale, load(FLOATS, c, (i % rows, cell))))

    return add_scores


def values_product(bits: int, rows: int, strips: int, head_size: int) -> Callable[..., None]:
    """As `online_softmax.product`, from a tile's first cell."""
    add_terms = _term_adder(bits, rows, strips, TILE, rows_apart=rows)
    each, scales, registers = 8 // bits, code_bytes(bits, head_size), rows * strips
    blocks, cells = -(-strips * STRIP // BLOCK), Vec("f32", TILE)
    weight_rows = blocks * rows

    @inline
    def add_values(
        a: np.ndarray, b: np.ndarray, c: np.ndarray, start: int, end: int, columns: int, upcoming: np.ndarray
    ) -> None:
        weights = scratch(cells, weight_rows)
        for at in range(scales, len(upcoming), CACHE_LINE):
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
                add_terms(weights, b, column, byte, sums, upcoming)
            for i in unrolled(registers):
                place = i % rows, column + i // rows * STRIP
                store(c, place, load(FLOATS, c, place) + sums[i])

    return add_values
