"""Is a kernel right? One check serves shipped kernels and users' alike."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from bankml.errors import BankmlError
from bankml.matmul.catalogue import resolve_kernel
from bankml.matmul.conformance_cases import cases
from bankml.matmul.conformance_oracle import error_shares
from bankml.matmul.linear import Linear, compile_steps, multiply_step
from bankml.matmul.offload import SharedKernel
from bankml.reference import ggml, library
from bankml.reference.ggml_types import can_multiply
from bankml_kernels.kernel import GGML_ORDER, Kernel

_GUARD_FLOATS = 256


@dataclass(frozen=True)
class Conformance:
    """`worst_error_share` is the largest error over its bound. `compared_rows` is 0 without ggml."""

    kernel: Kernel
    cases: int
    failures: tuple[str, ...]
    worst_error_share: float
    exact_rows: int
    compared_rows: int

    @property
    def passed(self) -> bool:
        return not self.failures

    def __repr__(self) -> str:
        verdict = f"passes {self.cases} cases" if self.passed else "FAILS"
        bits = f"{self.exact_rows} of {self.compared_rows} rows have ggml's bits"
        summary = f"{self.kernel.format} {self.kernel.name} {verdict}; "
        return "\n  ".join(
            [summary + (bits if self.compared_rows else "not compared with ggml"), *self.failures]
        )


def check(kernel: Kernel) -> Conformance:
    """Compares with a float64 product of the same quantised inputs, on inputs known to break kernels."""
    if not isinstance(kernel, Kernel):
        raise BankmlError(
            f"check takes a bankml.Kernel, such as one of bankml.ladder(format), not {kernel!r}"
        )
    if hasattr(kernel, "check_under_guards"):
        return kernel.check_under_guards()
    resolve_kernel(kernel.format, kernel)
    return check_on_any_cpu(kernel)


def check_on_any_cpu(kernel: Kernel) -> Conformance:
    """The SIMD layer stands in for instructions that this CPU lacks, or else refuses to compile."""
    with_ggml = library.available() and can_multiply(kernel.format)
    count, failures, worst, exact_rows, compared_rows = 0, [], 0.0, 0, 0
    tried = replace(kernel, features=frozenset())
    if isinstance(tried, SharedKernel) and tried.share is None:
        tried = replace(tried, share=0.5)  # measured on such small matrices, it would be none
    for case in cases(kernel.format, kernel.tile_rows):
        count += 1
        layer = Linear(case.blocks, kernel.format, tried)
        out, problems = (layer(case.x), []) if layer.offload else _run(layer, case.x)
        shares = error_shares(out, case.blocks, kernel.format, case.x, kernel.activations)
        worst = max(worst, float(shares.max()))
        problems += _wrong_outputs(out, shares)
        if with_ggml:
            same = out.view(np.uint32) == ggml.mul_mat(case.blocks, kernel.format, case.x).view(np.uint32)
            exact_rows, compared_rows = exact_rows + int(same.sum()), compared_rows + same.size
            if kernel.order == GGML_ORDER and not same.all():
                problems.append(f"claims ggml's order, but {(~same).sum()} of {same.size} outputs differ")
        failures += [f"{case.name}: {problem}" for problem in problems]
    return Conformance(kernel, count, tuple(failures), worst, exact_rows, compared_rows)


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


def _wrong_outputs(out: np.ndarray, shares: np.ndarray) -> Iterator[str]:
    if unwritten := int(np.isnan(out).sum()):
        yield f"{unwritten} of {out.size} outputs are NaN or were never written"
    elif wrong := int((shares > 1).sum()):
        token, row = np.unravel_index(shares.argmax(), shares.shape)
        yield (
            f"{wrong} of {out.size} outputs are wrong; "
            f"token {token}, row {row} is off by {shares.max():.3g} times the bound"
        )
