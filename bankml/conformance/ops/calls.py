"""One call of an op: its steps on any kernel, its result in float64 with a bound, and ggml's graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from bankml.conformance.result import wrong_outputs
from bankml.reference.ggml_ops import OpGraph
from bankml_kernels.ops import OpKernel
from bankml_kernels.runtime.program import Step

ROUNDING = 2.0**-24
# Of the sum of an output's absolute terms. It leaves room for a polynomial in place of exp.
TOLERANCE = 256 * ROUNDING
NEGLIGIBLE = 1e-20  # a kernel may drop a smaller factor, so as to make no slow subnormal number
_UNDERFLOW = 1e-30

# Gives a copy of an array, somewhere of the caller's choosing.
Place = Callable[[np.ndarray], np.ndarray]
# For each output, its value in float64 and the most that a right kernel is off by.
Expected = list[tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class BoundCall:
    steps: list[Step]
    outputs: tuple[np.ndarray, ...]
    read_only: dict[str, np.ndarray]  # inputs that the model goes on to use


@dataclass(frozen=True)
class Verdict:
    worst_share: float  # the largest error over its bound
    problems: list[str]


class OpCall(ABC):
    axes: ClassVar[tuple[str, ...]] = "token", "column"  # of the first output
    state_axes: ClassVar[tuple[str, ...]] = "token", "channel"  # of a second, which is a state

    @abstractmethod
    def bind(self, kernel: OpKernel, place: Place, threads: int) -> BoundCall:
        """On copies of the inputs, with outputs that start as NaN."""

    @abstractmethod
    def expected(self) -> Expected: ...

    @abstractmethod
    def ggml_graph(self) -> OpGraph | None:
        """Of the first output. None if no graph of ggml's does this op alone."""

    @property
    def nbytes(self) -> int:
        """That a call must read: as a rule, all of its arrays."""
        return sum(held.nbytes for held in vars(self).values() if isinstance(held, np.ndarray))

    @property
    def products(self) -> int:
        """Roughly how many a plain kernel makes."""
        return self.nbytes

    @property
    def units(self) -> int:
        """Of work, as its spec names them."""
        return self._expected[0][0].size

    def judge(self, outputs: Sequence[np.ndarray]) -> Verdict:
        shares = [shares_of(out, *own) for out, own in zip(outputs, self._expected, strict=True)]
        problems = list(wrong_outputs(outputs[0], shares[0], self.axes))
        for state, own in zip(outputs[1:], shares[1:], strict=True):
            problems += (
                f"in the state that it leaves, {w}" for w in wrong_outputs(state, own, self.state_axes)
            )
        return Verdict(max(own.max() for own in shares), problems)

    @cached_property
    def _expected(self) -> Expected:
        return self.expected()


def shares_of(out: np.ndarray, expected: np.ndarray, bound: np.ndarray) -> np.ndarray:
    return np.nan_to_num(np.abs(out - expected) / (bound + _UNDERFLOW), nan=np.inf, posinf=np.inf)


def unwritten(like: np.ndarray) -> np.ndarray:
    return np.full(like.shape, np.nan, np.float32)


def sigmoid(x: np.ndarray) -> np.ndarray:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))
