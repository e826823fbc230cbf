"""Seeded inputs for the conformance check: ordinary ones, and the kinds that have broken kernels."""

from collections.abc import Iterator
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from bankml.gguf import Format, dequantise, format_named
from bankml.matmul.conformance_oracle import WITH_MINS
from bankml_kernels.blocks import SPAN
from bankml_kernels.summed_activations import SUPERBLOCK

_FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_SCALE_FIRST, _SCALE_AND_MIN_FIRST = slice(0, 2), slice(0, 4)
# Where a block keeps its f16 factors. Any other byte of these formats may have any value.
_FACTORS = {
    **dict.fromkeys(["Q1_0", "Q2_0", "Q4_0", "Q5_0", "Q8_0"], _SCALE_FIRST),
    **dict.fromkeys(WITH_MINS, _SCALE_AND_MIN_FIRST),
    "Q6_K": slice(208, 210),
}
# The bytes of extreme weights, where those are not all ones and all zeros.
_EXTREME_CODES = {"Q8_0": (0x7F, 0x80)}
_Q6_K_SCALES, _SIX_BIT_SCALES = slice(192, 208), slice(4, 16)
_LONG_ROW = 12288


@dataclass(frozen=True)
class Case:
    name: str
    blocks: np.ndarray
    x: np.ndarray  # float32 (tokens, cols)


def random_blocks(format: Format, rows: int, blocks: int, rng: np.random.Generator) -> np.ndarray:
    """Any bytes that decode to moderate weights, so that every code appears."""
    if format.name in _FLOATS:
        return rng.standard_normal((rows, blocks)).astype(_FLOATS[format.name]).view(np.uint8)
    data = rng.integers(0, 256, (rows * blocks, format.block_bytes), np.uint8)
    if format.name in _FACTORS:
        factors = data[:, _FACTORS[format.name]].view(np.float16)
        factors[:] = rng.normal(0, 0.03, factors.shape)
        return data.reshape(rows, -1)
    redraw = np.arange(len(data))
    while len(redraw):
        data[redraw] = rng.integers(0, 256, (len(redraw), format.block_bytes), np.uint8)
        with np.errstate(all="ignore"):
            redraw = redraw[~(np.abs(dequantise(data[redraw], format.name)).max(axis=1) < 1e4)]
    return data.reshape(rows, -1)


def cases(format_name: str, tile_rows: int) -> Iterator[Case]:
    format, rng = format_named(format_name), np.random.default_rng(0)
    unit = 11 if format.name in _FLOATS else 1  # a float is a block of one, so take more of them

    def ordinary(name: str, rows: int, blocks: int, tokens: int) -> Case:
        x = rng.standard_normal((tokens, unit * blocks * format.block_weights), np.float32)
        return Case(name, random_blocks(format, rows, unit * blocks, rng), x)

    shapes = [
        (1, 1, 1),
        (tile_rows, 2, 1),
        (3 * tile_rows + 5, 7, 1),
        (2 * tile_rows + 1, 3, 2),
        (72, 16, 37),
    ]
    for rows, blocks, tokens in shapes:
        yield ordinary(f"{rows} rows, {blocks} blocks, {tokens} tokens", rows, blocks, tokens)
    for tokens in 1, 13:
        yield from _awkward_values(ordinary(f"{tokens} tokens", tile_rows + 3, 5, tokens), format)
        yield from _saturating(format, tile_rows + 1, tokens)


def _awkward_values(case: Case, format: Format) -> Iterator[Case]:
    sparse, spiky, gaps = case.x.copy(), case.x.copy(), case.blocks.copy()
    sparse[:, : max(SPAN, format.block_weights)], spiky[:, ::45] = 0, 3000
    gaps[::2, : format.block_bytes], gaps[1] = 0, 0
    yield Case(f"zero blocks, {case.name}", gaps, sparse)
    yield Case(f"zero input, {case.name}", case.blocks, np.zeros_like(case.x))
    yield Case(f"outliers, {case.name}", case.blocks, spiky)
    yield Case(f"subnormal input scales, {case.name}", case.blocks, case.x * np.float32(1e-4))
    if format.name in _FACTORS:
        faint = case.blocks.reshape(-1, format.block_bytes).copy()
        faint[:, _FACTORS[format.name]][:, 1::2] &= 0x83  # clears each f16's exponent
        yield Case(f"subnormal weight scales, {case.name}", faint.reshape(case.blocks.shape), case.x)


def _saturating(format: Format, rows: int, tokens: int) -> Iterator[Case]:
    """Random signs cancel, and so hide an overflow of 8- and 16-bit sums. These do not."""
    if format.name not in _FACTORS:
        return
    for code in _EXTREME_CODES.get(format.name, (0xFF, 0x00)):
        block = np.full(format.block_bytes, code, np.uint8)
        block[_FACTORS[format.name]].view(np.float16)[:] = 2.0**-6
        if format.name == "Q6_K":
            block[_Q6_K_SCALES] = 0x7F if code else 0x80
        elif format.name in ("Q4_K", "Q5_K"):
            block[_SIX_BIT_SCALES] = 0xFF
        blocks = np.tile(block, (rows, _LONG_ROW // format.block_weights))
        for value in 127, -127:
            x = np.full((tokens, _LONG_ROW), value, np.float32)
            if format.block_weights == SUPERBLOCK:
                x[:, ::SUPERBLOCK] = 127  # Q8_K takes its sign from the first of the largest values
            yield Case(f"codes of {code:#04x} against {value:+}, {tokens} tokens", blocks, x)
