"""Each op alone, against the graph that llama.cpp builds for it."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from bankml.conformance.ops.attention import Attention
from bankml.conformance.ops.gates import Gate
from bankml.conformance.ops.norm import Norm
from bankml.conformance.ops.rope import Rotation
from bankml.conformance.ops.spec import normal
from bankml.gate.bits import same_bits, same_rows
from bankml.gate.checks import Check, Outcome, Setup, tally
from bankml.gate.op_calls import attention_inputs, beside_ggml
from bankml.gate.records import Tally
from bankml_kernels.ops import Rope

_ROWS = 100
_ROPES = {
    "adjacent pairs": Rope(64, 1e5),
    "halves with YaRN": Rope(128, 1e6, "halves", 0.25, ext_factor=1.0, original_context=16384),
    "a factor for each frequency": Rope(128, 5e5, frequency_factors=tuple(np.geomspace(1, 32, 64))),
}
FAR_POSITIONS = 0, 1000, 16_380, 40_000, 65_000
# Heads, KV heads and head size: SmolLM2's, and a quarter of Bonsai-8B's heads.
_HEADS = (9, 3, 64), (8, 2, 128)
_QUERY_SCALES = 0.3, 1.5, 40  # from a flat softmax to one that underflows
# On both sides of where the padded cache grows, and of where two, three or four threads divide it.
_SPLIT_CELLS = 257, 258, 342, 343, 384, 385, 511, 512, 513, 576, 577, 683, 685, 768, 769, 1000
# Where the exponential leaves the normal range, saturates, and meets what is not a number.
_EDGES = 0, 1e-45, 1e-38, 87.3, 87.7, 88.4, 88.8, 103.9, 133, 134, 1e7, 1e10, 3e38, np.inf, np.nan
SWIGLU_VALUES = np.array([*np.linspace(-120, 120, 24_600), *_EDGES, *np.negative(_EDGES)], np.float32)


def _norm(setup: Setup) -> Iterator[Tally]:
    kernel: Any = setup.kernel("norm")

    def compare(width: int) -> Outcome:
        sizes = np.array([0, *np.geomspace(1e-25, 1e15, _ROWS - 1)], np.float32)
        call = Norm(normal(0, _ROWS, width) * sizes[:, None], normal(1, width), 1e-6)
        return f"width {width}", same_rows(*beside_ggml(call, kernel, setup.threads))

    yield tally(kernel.name, map(compare, (100, 128, 576, 4096)))


def _rope(setup: Setup) -> Iterator[Tally]:
    kernel: Any = setup.kernel("rope")

    def compare(rope: Rope, position: int) -> Outcome:
        call = Rotation(normal(position, _ROWS // 4, 4, rope.dims), rope, position)
        return f"from position {position}", same_rows(*beside_ggml(call, kernel, setup.threads))

    for name, rope in _ROPES.items():
        yield tally(f"{kernel.name}, {name}", (compare(rope, position) for position in FAR_POSITIONS))


def _swiglu(setup: Setup) -> Iterator[Tally]:
    kernel: Any = setup.kernel("swiglu")
    # ggml rounds a row's last, partial vector differently, so one width has such an end.
    for width in 1536, 100:
        gate = np.resize(SWIGLU_VALUES, (-(-len(SWIGLU_VALUES) // width), width))
        same = same_bits(*beside_ggml(Gate(gate, normal(0, *gate.shape)), kernel, setup.threads))
        yield tally(f"{kernel.name}, rows of {width}", [("the values", same.ravel()[: len(SWIGLU_VALUES)])])


def _attention(
    sizes: Sequence[tuple[int, int]], thread_counts: Sequence[int], setup: Setup
) -> Iterator[Tally]:
    """`sizes` are (tokens, cells)."""
    kernel: Any = setup.kernel("attention")

    def compare(heads: tuple[int, int, int], threads: int) -> Iterator[Outcome]:
        for (tokens, cells), scale in product(sizes, _QUERY_SCALES):
            call = Attention(*attention_inputs(tokens, cells, *heads, scale), must_append=True)
            yield f"{tokens} of {cells} cells", same_rows(*beside_ggml(call, kernel, threads))

    for heads, threads in product(_HEADS, thread_counts or [setup.threads]):
        yield tally(f"{kernel.name}, heads of {heads[2]}, threads {threads}", compare(heads, threads))


CHECKS = (
    Check("rms norm", "rows of every size from zero to 1e15 have ggml's bits", _ROWS, _norm),
    Check("rope", "heads rotated at positions out to 65,000 have ggml's bits", _ROWS, _rope),
    Check(
        "attention chunk",
        "heads of up to 63 tokens, attended cell by cell, have ggml's bits",
        _ROWS,
        partial(_attention, [(1, 1), (1, 17), (1, 256), (2, 600), (28, 28), (63, 300)], ()),
    ),
    Check(
        "attention tiled",
        "heads of 64 to 512 tokens, attended in tiles, have ggml's bits",
        _ROWS,
        partial(_attention, [(64, 64), (100, 333), (512, 600)], ()),
    ),
    Check(
        "attention split",
        "heads of one token, over 257 to 1,000 cells that 2, 3 and 4 threads divide, have ggml's bits",
        _ROWS,
        partial(_attention, [(1, cells) for cells in _SPLIT_CELLS], (2, 3, 4)),
    ),
    Check("swiglu", "values across ±120 and at the edges have ggml's bits", 24_600, _swiglu),
)
