"""A step whose time gives the core's clock rate."""

import numpy as np

from bankml_kernels.runtime.jit import jit
from bankml_kernels.runtime.program import Step
from bankml_kernels.simd.clock import CHAIN_CYCLES, chain_of_adds


@jit
def _count_cycles(counted: np.ndarray, chains: int) -> None:
    total = 0
    for _ in range(chains):
        total = chain_of_adds(total, 1)
    counted[0] = total


def clock_step(cycles: int) -> Step:
    """Takes that many cycles, rounded down to hundreds, and leaves their number in its first argument."""
    return Step(_count_cycles, (np.zeros(1, np.int64), cycles // CHAIN_CYCLES))
