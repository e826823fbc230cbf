"""Kernels as a notebook defines them: in cells, which share one namespace and can be run again."""

import itertools
import linecache

import numpy as np

from bankml.gguf import format_named
from bankml.matmul.conformance_cases import random_blocks

IMPORTS = """
import numba
import numpy as np
import bankml
from bankml_kernels.blocks import read_scale
from bankml_kernels.simd import *
i8x32, i32x32 = Vec("i8", 32), Vec("i32", 32)
"""
PLAIN = """
def weight(blocks, row, block, i):
    return np.int8(blocks[row, 34 * block + 2 + i])

@bankml.kernel("Q8_0")
def mine(blocks, x, out):
    for row in range(len(out)):
        total = np.float32(0)
        for block in range(len(x.d)):
            exact = 0
            for i in range(32):
                exact += weight(blocks, row, block, i) * x.q[32 * block + i]
            total += np.float32(exact) * read_scale(blocks, row, 34 * block) * x.d[block]
        out[row] = total
"""
VECTORS = """
@bankml.kernel("Q8_0")
def mine(blocks, x, out):
    for row in range(len(out)):
        total = np.float32(0)
        for block in range(len(x.d)):
            prefetch(blocks, (row, 34 * block + 4096))
            codes = convert(i32x32, load(i8x32, blocks, (row, 34 * block + 2)))
            exact = sum_lanes(codes * convert(i32x32, load(i8x32, x.q, 32 * block)))
            total += np.float32(exact) * read_scale(blocks, row, 34 * block) * x.d[block]
        out[row] = total
"""
_numbers = itertools.count()


class Notebook(dict):
    def __init__(self, *cells):
        super().__init__(__name__="__main__")
        for cell in IMPORTS, *cells:
            self.run(cell)

    def run(self, cell):
        name = f"<cell {next(_numbers)}>"
        linecache.cache[name] = len(cell), None, cell.splitlines(keepends=True), name
        exec(compile(cell, name, "exec"), self)


def edited(cell, old, new):
    assert old in cell
    return cell.replace(old, new)


def some_blocks(format="Q8_0", rows=21, blocks=3):
    layout, rng = format_named(format), np.random.default_rng(1)
    x = rng.standard_normal(blocks * layout.block_weights, np.float32)
    return random_blocks(layout, rows, blocks, rng), x
