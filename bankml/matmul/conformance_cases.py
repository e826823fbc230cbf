"""Seeded inputs for the conformance check: ordinary ones, and the kinds that have broken kernels.

Every format gets the same cases. What they need to know of it comes from its record, or from the
quantiser of a format that is declared by its functions.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bankml.errors import BankmlError
from bankml.gguf import Format, format_named
from bankml.matmul.anatomy import extreme_blocks, factors_of, is_opaque, quantised_noise
from bankml_kernels.blocks import SPAN
from bankml_kernels.formats.record import SUPERBLOCK

LONGEST_ROW = 28672  # a 70B Llama's feed-forward width
_ODD_ROW = 4096  # and one block more
_BATCH = 13  # whole groups of 4 or 6 tokens, and one left over
_FEWEST_LONG_ROWS = 4
_LARGEST_FACTOR = 2.0**80  # of a type with float32's range: the products must stay finite
_WEIGHT_SIZE = 0.03
_LARGEST_INPUT = 8e6  # its scale is near the largest f16


@dataclass(frozen=True)
class Case:
    name: str
    blocks: np.ndarray
    x: np.ndarray  # float32 (tokens, cols)


def random_blocks(format: Format, rows: int, blocks: int, rng: np.random.Generator) -> np.ndarray:
    """Any codes and sub-block scales, under factors of one size, so that no block drowns another."""
    if is_opaque(format):
        return rng.choice(quantised_noise(format, _WEIGHT_SIZE), rows * blocks).reshape(rows, -1)
    factors = factors_of(format)
    if format.block_weights == 1:
        return rng.standard_normal((rows, blocks)).astype(factors.dtype).view(np.uint8)
    data = rng.integers(0, 256, (rows * blocks, format.block_bytes), np.uint8)
    return factors.written(data, rng.normal(0, _WEIGHT_SIZE, (len(data), len(factors)))).reshape(rows, -1)


def cases(format_name: str, tile_rows: int) -> Iterator[Case]:
    format, rng = format_named(format_name), np.random.default_rng(0)
    unit = 11 if format.block_weights == 1 else 1  # a float is a block of one, so take more of them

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
    for tokens in 1, _BATCH:
        yield from _awkward_values(ordinary(f"{tokens} tokens", tile_rows + 3, 5, tokens), format)
        yield from _awkward_scales(
            ordinary(f"{tokens} tokens", max(tile_rows + 3, 64), 3, tokens), format, rng
        )
    odd, longest = (cols + -cols % format.block_weights for cols in (_ODD_ROW, LONGEST_ROW))
    yield from _random_rows(format, tile_rows, odd + format.block_weights)
    yield from row_cases(format.name, tile_rows, longest)


def row_cases(format_name: str, tile_rows: int, cols: int) -> Iterator[Case]:
    """For rows of `cols` weights: random ones and saturating ones, against one token and a batch."""
    format = format_named(format_name)
    if cols < 1 or not format.fits(cols):
        raise BankmlError(f"a {format.name} row is one or more blocks of {format.block_weights}, not {cols}")
    yield from _random_rows(format, tile_rows, cols)
    yield from _saturating(format, tile_rows, cols)


def _awkward_values(case: Case, format: Format) -> Iterator[Case]:
    sparse, spiky, gaps = case.x.copy(), case.x.copy(), case.blocks.copy()
    sparse[:, : max(SPAN, format.block_weights)], spiky[:, ::45] = 0, 3000
    zero = quantised_noise(format, 0)[0] if is_opaque(format) else np.zeros(format.block_bytes, np.uint8)
    gaps[::2, : format.block_bytes], gaps[1] = zero, np.resize(zero, gaps.shape[1])
    large = case.x * np.float32(80_000)
    large[1::2, -1] = _LARGEST_INPUT
    yield Case(f"zero blocks, {case.name}", gaps, sparse)
    yield Case(f"zero input, {case.name}", case.blocks, np.zeros_like(case.x))
    yield Case(f"outliers, {case.name}", case.blocks, spiky)
    yield Case(f"subnormal input scales, {case.name}", case.blocks, case.x * np.float32(1e-4))
    yield Case(f"large input, {case.name}", case.blocks, large)


def _awkward_scales(case: Case, format: Format, rng: np.random.Generator) -> Iterator[Case]:
    """A row's scales are of one size, as the bound follows the largest. Half of them are negative."""
    if is_opaque(format):
        for name, size in ("small", 1e-4), ("middling", 1.0), ("large", 100.0):
            drawn = rng.choice(quantised_noise(format, size), case.blocks.size // format.block_bytes)
            yield Case(f"{name} weights, {case.name}", drawn.reshape(case.blocks.shape), case.x)
        return
    factors, rows = factors_of(format), len(case.blocks)
    import ml_dtypes  # slow to import

    blocks, limits = case.blocks.reshape(-1, format.block_bytes), ml_dtypes.finfo(factors.dtype)
    least, normal = float(limits.smallest_subnormal), float(limits.smallest_normal)
    largest = min(float(limits.max), _LARGEST_FACTOR)
    # Products of float32's own subnormals would lose bits in any kernel.
    x = case.x * np.float32(2.0**20 if normal < 1e-30 else 1)
    shape = rows, len(blocks) // rows, len(factors)
    shares = np.minimum(rng.uniform(0.5, 1.1, shape), 1) * rng.choice([-1, 1], shape)
    every_size = np.geomspace(normal, largest, rows)[:, None, None]
    kinds = {
        "subnormal weight scales": np.geomspace(least, normal, rows)[:, None, None],
        "weight scales of every size, and zero": every_size * (rng.random(shape) > 0.2),
        "largest weight scales": largest,
    }
    for name, sizes in kinds.items():
        scaled = factors.written(blocks, (sizes * shares).reshape(len(blocks), -1))
        yield Case(f"{name}, {case.name}", scaled.reshape(rows, -1), x)


def _random_rows(format: Format, tile_rows: int, cols: int) -> Iterator[Case]:
    """The bound grows with a row, and a long one's would hide a wrong code. So in the batch, every other
    token is zero but for a short stretch. The last of those ends the row."""
    rng, rows = np.random.default_rng(cols), max(tile_rows + 1, _FEWEST_LONG_ROWS)
    blocks = random_blocks(format, rows, cols // format.block_weights, rng)
    x = rng.standard_normal((1 + _BATCH, cols), np.float32)
    alone, batch = x[:1], x[1:]
    for token, end in zip(batch[1::2], np.linspace(0, cols, _BATCH // 2 + 1)[1:].astype(int), strict=True):
        token[: max(0, end - SUPERBLOCK)], token[end:] = 0, 0
    for tokens in alone, batch:
        yield Case(f"{cols} columns, {len(tokens)} tokens", blocks, tokens)


def _saturating(format: Format, tile_rows: int, cols: int) -> Iterator[Case]:
    """Random signs cancel, and so hide an overflow of 8- and 16-bit sums. These do not."""
    extremes = extreme_blocks(format)
    rows = np.arange(max(tile_rows + 1, len(extremes)))
    # An odd period, so that every extreme meets even and odd lanes.
    blocks = np.tile(extremes[rows % (len(extremes) | 1) % len(extremes)], cols // format.block_weights)
    for name, values in (
        ("+127", [127]),
        ("-127", [-127]),
        ("either sign", np.resize([127, -127, -127], _BATCH)),
    ):
        x = np.repeat(np.array(values, np.float32)[:, None], cols, axis=1)
        if format.block_weights % SUPERBLOCK == 0:
            x[:, ::SUPERBLOCK] = 127  # Q8_K takes its sign from the first of the largest values
        yield Case(f"extreme codes against {name}, {cols} columns, {len(x)} tokens", blocks, x)
