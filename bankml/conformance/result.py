"""What a check found, for a matmul kernel and an op's alike."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

# What a model adds to a check: (rows, cols) for a matmul, and for an op what its module in `ops` describes.
Shape = tuple[int, ...]
DIGEST_LENGTH = 12


@dataclass(frozen=True)
class Conformance:
    """`worst_error_share` is the largest error over its bound. `compared_rows` is 0 without ggml.

    An op's outputs count as its rows.
    """

    kernel: Any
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
        unit = "outputs" if hasattr(self.kernel, "op") else "rows"
        bits = f"{self.exact_rows} of {self.compared_rows} {unit} have ggml's bits"
        summary = f"{kind_of(self.kernel)} {self.kernel.name} {verdict}; "
        return "\n  ".join(
            [summary + (bits if self.compared_rows else "not compared with ggml"), *self.failures]
        )


def kind_of(kernel: Any) -> str:
    """An op, or the format of a matmul's weights."""
    return kernel.op if hasattr(kernel, "op") else kernel.format


def named_with_code(kernel: Any, label: str | None = None) -> str:
    """A user's kernel keeps its name through edits, so its digest tells one version from another."""
    code = f" (code {kernel.sha256[:DIGEST_LENGTH]})" if hasattr(kernel, "sha256") else ""
    return f"{label or kernel.name}{code}"


def failed(kernel: Any, problem: str) -> Conformance:
    return Conformance(kernel, 0, (problem,), np.inf, 0, 0)


def together(kernel: Any, parts: Sequence[Conformance]) -> Conformance:
    return Conformance(
        kernel,
        sum(part.cases for part in parts),
        tuple(failure for part in parts for failure in part.failures),
        max((part.worst_error_share for part in parts), default=0.0),
        sum(part.exact_rows for part in parts),
        sum(part.compared_rows for part in parts),
    )


def judged(
    kernel: Any, case: str, problems: Sequence[str], shares: np.ndarray, same_bits: np.ndarray | None
) -> Conformance:
    """Of one case."""
    exact, compared = (0, 0) if same_bits is None else (int(same_bits.sum()), same_bits.size)
    failures = tuple(f"{case}: {problem}" for problem in problems)
    return Conformance(kernel, 1, failures, float(shares.max()), exact, compared)


def wrong_outputs(out: np.ndarray, shares: np.ndarray, axes: Sequence[str]) -> Iterator[str]:
    """`shares` is each output's error over its bound, and `axes` names their axes."""
    if unwritten := int(np.isnan(out).sum()):
        yield f"{unwritten} of {out.size} outputs are NaN or were never written"
    elif wrong := int((shares > 1).sum()):
        worst = zip(axes, np.unravel_index(shares.argmax(), shares.shape), strict=True)
        yield (
            f"{wrong} of {out.size} outputs are wrong; {', '.join(f'{axis} {at}' for axis, at in worst)} "
            f"is off by {shares.max():.3g} times the bound"
        )


def false_order(same_bits: np.ndarray | None) -> Iterator[str]:
    if same_bits is not None and not same_bits.all():
        yield f"claims ggml's order, but {(~same_bits).sum()} of {same_bits.size} outputs differ"
