"""What a matmul needs to know of a kernel that gives some of its rows to another device."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from bankml_kernels.activations import Activations
from bankml_kernels.matmul.kernel import Kernel

# gpu_fast has all the rows, split_fast measures its share, and split_fast_30 takes 30%.
GPU_NAME = re.compile(
    r"(?P<family>gpu|split)_(?P<rung>exact|fast)(?:_(?P<percent>\d{1,3}(?:\.\d+)?))?(?P<software>_software)?"
)


class Offload(Protocol):
    """A matrix's rows from `first_row` on, which is where one of the CPU's tiles starts.

    Unless it `takes_prompts`, it multiplies lone tokens only, and the CPU keeps every row for batches.
    """

    first_row: int
    takes_prompts: bool
    nbytes: int
    activations: Activations

    def calls(self, x: Any, out: np.ndarray) -> tuple[Callable[[], None], Callable[[], None]]:
        """One that starts multiplying prepared `x` and returns, and one that waits and fills `out`."""


@dataclass(frozen=True, repr=False)
class SharedKernel(Kernel, ABC):
    """Its functions are those of the CPU's rows. `share` is the device's, or None to measure it."""

    share: float | None = None

    @abstractmethod
    def offload(self, blocks: np.ndarray, threads: int) -> Offload | None:
        """None if the device gets no row of this matrix."""
