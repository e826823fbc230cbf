"""All that the check, a race and the lab know about one op."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from bankml.conformance.ops.calls import OpCall
from bankml.conformance.result import Shape

NamedCall = tuple[str, OpCall]

WIDTHS = (1,), (77,), (576,), (28672,)
WHOLE_BATCH = 513
_BATCHES = 1, 2, 13, 67, WHOLE_BATCH
_MOST_VALUES = 1 << 19  # in a batch, so that a wide one has fewer tokens


@dataclass(frozen=True, kw_only=True)
class OpSpec:
    """A shape is what a model's site adds to the check. Each op's module says what its numbers are."""

    usual_shapes: tuple[Shape, ...]
    cases: Callable[..., Iterator[NamedCall]]  # (rng, *shape): ordinary inputs, and those that break kernels
    ordinary: Callable[..., OpCall]  # (rng, tokens, *shape), and `depth=` if it has one
    raced: tuple[str, Shape]  # a model and its shape, for a race that names none
    words: str = "rows of {:,}"  # for a shape
    unit: str = "value"  # instructions are counted for each
    has_depth: bool = False  # its work depends on how many tokens came before
    streams: str = ""  # what a lone token reads from memory, since a model has one for each layer
    at_depth: Callable[[Shape, int], Shape] = lambda shape, cells: shape  # so that its cases reach so far
    smallest: Callable[[Shape], Shape] = lambda shape: shape  # that runs the same loops

    def call(self, shape: Shape, tokens: int, depth: int) -> OpCall:
        """For timing. `depth` tokens come before these."""
        more = {"depth": depth} if self.has_depth else {}
        return self.ordinary(np.random.default_rng(0), tokens, *shape, **more)


def normal(seed: np.random.Generator | int, *shape: int, scale: float = 1) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(scale)


def batches(width: int) -> list[int]:
    return [tokens for tokens in _BATCHES if tokens <= 2 or tokens * width <= _MOST_VALUES]
