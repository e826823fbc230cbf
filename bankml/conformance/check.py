"""Is a matmul kernel right? One check serves shipped kernels and users' alike."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import numpy as np

from bankml.conformance.result import Conformance, Shape, false_order, judged, together, wrong_outputs
from bankml.gguf import format_named
from bankml.matmul.conformance_cases import Case, cases, random_blocks, row_cases
from bankml.matmul.conformance_oracle import error_shares
from bankml.matmul.linear import Linear, compile_steps, multiply_step
from bankml.matmul.offload import SharedKernel
from bankml.reference import ggml, library
from bankml.reference.ggml_types import can_multiply
from bankml_kernels.matmul.kernel import GGML_ORDER, Kernel

_GUARD_FLOATS = 256
_DISTINCT_ROWS = 61  # a prime, so that a row index that wraps around meets another row
_USUAL_ROWS = 64  # the usual cases have more


def shaped_case(kernel: Kernel, rows: int, cols: int, tokens: int) -> Case:
    format, rng = format_named(kernel.format), np.random.default_rng(0)
    few = random_blocks(format, min(rows, _DISTINCT_ROWS), cols // format.block_weights, rng)
    x = rng.standard_normal((tokens, cols), np.float32)
    return Case(f"{rows} rows, {cols} columns, {tokens} tokens", np.resize(few, (rows, few.shape[1])), x)


def narrowest_row(kernel: Kernel) -> int:
    return max(format_named(kernel.format).block_weights, kernel.activations.span)


def model_cases(kernel: Kernel, shapes: Collection[Shape]) -> Iterator[Case]:
    """Each length of row, and the most rows. Both at once would take as long as the model does."""
    for cols in sorted({cols for _, cols in shapes}):
        yield from row_cases(kernel.format, kernel.tile_rows, cols)
    if (tallest := max((rows for rows, _ in shapes), default=0)) > _USUAL_ROWS:
        yield shaped_case(kernel, tallest, narrowest_row(kernel), 1)


def check_on_any_cpu(kernel: Kernel, tried: Iterable[Case] | None = None) -> Conformance:
    """The SIMD layer stands in for instructions that this CPU lacks, or else refuses to compile."""
    anywhere = replace(kernel, features=frozenset())
    if isinstance(anywhere, SharedKernel) and anywhere.share is None:
        anywhere = replace(anywhere, share=0.5)  # measured on such small matrices, it would be none
    tried = cases(kernel.format, kernel.tile_rows) if tried is None else tried
    return together(kernel, [_check_case(anywhere, case) for case in tried])


def _check_case(kernel: Kernel, case: Case) -> Conformance:
    layer, same_bits = Linear(case.blocks, kernel.format, kernel), None
    out, problems = (layer(case.x), []) if layer.offload else _run(layer, case.x)
    shares = error_shares(out, case.blocks, kernel.format, case.x, kernel.activations)
    problems += wrong_outputs(out, shares, ("token", "row"))
    if library.available() and format_named(kernel.format).is_in_ggml and can_multiply(kernel.format):
        theirs = ggml.mul_mat(case.blocks, kernel.format, case.x)
        # Where ggml overflows an f16 of its own, it has no bits to match.
        same_bits = (out.view(np.uint32) == theirs.view(np.uint32))[np.isfinite(theirs)]
    problems += false_order(same_bits) if kernel.order == GGML_ORDER else ()
    return judged(kernel, case.name, problems, shares, same_bits)


def _run(layer: Linear, x: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Once whole and once a tile at a time, as threads may take it, into NaN with more NaN on either side."""
    prepared = layer.kernel.activations.allocate(*x.shape)
    arena = np.full(len(x) * layer.padded_rows + 2 * _GUARD_FLOATS, np.nan, np.float32)
    out = arena[_GUARD_FLOATS:-_GUARD_FLOATS].reshape(len(x), -1)
    step, results = multiply_step(layer, prepared, out), []
    for grain in len(layer.weights), 1:
        out[:] = np.nan
        compile_steps([layer.kernel.activations.step(x, prepared), replace(step, grain=grain)]).run(1)
        results.append(out[:, : layer.rows].copy())
    problems = []
    if results[0].tobytes() != results[1].tobytes():
        problems.append("the result depends on how rows are divided among threads")
    if not np.isnan([arena[:_GUARD_FLOATS], arena[-_GUARD_FLOATS:]]).all():
        problems.append("wrote outside its output")
    return results[0], problems
