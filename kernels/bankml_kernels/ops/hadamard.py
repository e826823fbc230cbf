"""The Walsh-Hadamard rotation of each block of a row, after a change of signs. It keeps lengths."""

import math

import numpy as np

from bankml_kernels.ops.record import FLOATS, LANES, OpKernel, grain_of, require_floats
from bankml_kernels.runtime.jit import inline, jit
from bankml_kernels.runtime.program import Split, Step
from bankml_kernels.simd import fma, load, load_repeated, splat, store, unrolled
from bankml_kernels.simd.records import row_of

_SIGNS = np.array([[(-1) ** (i & j).bit_count() for j in range(LANES)] for i in range(LANES)], np.float32)


def hadamard_steps(
    kernel: OpKernel, x: np.ndarray, signs: np.ndarray, block: int, out: np.ndarray
) -> list[Step]:
    """`x` and `out` are (tokens, width), and `signs` is (width,)."""
    kernel.require("hadamard")
    require_floats("x", x, "tokens", "width")
    require_floats("signs", signs, x.shape[1])
    require_floats("out", out, *x.shape, written=True)
    if block < 1 or block.bit_count() > 1 or x.shape[1] % block:
        raise ValueError(f"the block must be a power of two that divides {x.shape[1]}, not {block}")
    # One token divides by its blocks, and a prompt keeps its rows whole.
    axis, unit = (1, block) if len(x) == 1 else (0, 1)
    own = Split(signs, unit=block) if axis else signs
    grain = grain_of(4 * (block if axis else len(signs)))
    return [kernel.step(Split(x, axis, unit), own, block, Split(out, axis, unit), grain=grain)]


@jit
def reference(x: np.ndarray, signs: np.ndarray, block: int, out: np.ndarray) -> None:
    """`x` and `out` are (some tokens, some whole blocks), and `signs` is of those columns."""
    for token in range(len(x)):
        for i in range(len(signs)):
            out[token, i] = x[token, i] * signs[i] / math.sqrt(block)
        gap = 1
        while gap < block:
            for i in range(len(signs)):
                if not i & gap:
                    a, b = out[token, i], out[token, i + gap]
                    out[token, i], out[token, i + gap] = a + b, a - b
            gap *= 2


@inline
def rotate(x: np.ndarray, out: np.ndarray, length: int, block: int, scale: np.float32) -> None:
    """Blocks of at least one vector. `out` may be `x`."""
    for at in range(0, length, LANES):
        total = splat(FLOATS, 0)
        for lane in unrolled(LANES):
            total = fma(load_repeated(FLOATS, x, at + lane, 4), load(FLOATS, _SIGNS, (lane, 0)), total)
        store(out, at, total * scale)
    gap = LANES
    while gap < block:
        for start in range(0, length, 2 * gap):
            for at in range(start, start + gap, LANES):
                a, b = load(FLOATS, out, at), load(FLOATS, out, at + gap)
                store(out, at, a + b)
                store(out, at + gap, a - b)
        gap *= 2


@jit
def butterflies(x: np.ndarray, signs: np.ndarray, block: int, out: np.ndarray) -> None:
    if block < LANES:
        reference(x, signs, block, out)
        return
    for token in range(len(x)):
        for start in range(0, len(signs), block):
            own = row_of(out, token)[start : start + block]
            for i in range(0, block, LANES):
                store(own, i, load(FLOATS, x, (token, start + i)) * load(FLOATS, signs, (start + i,)))
            rotate(own, own, block, block, np.float32(1 / math.sqrt(block)))


LADDER = (
    OpKernel("reference", "hadamard", reference, order="the nearest pairs first"),
    OpKernel("butterflies", "hadamard", butterflies, order="16 by a product, and then pairs"),
)
