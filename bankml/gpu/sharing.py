"""Finds by measurement how many of a matrix's rows a GPU should take."""

from collections.abc import Callable

import numpy as np

from bankml.matmul.linear import Linear, Workspace, compile_steps, projection_steps
from bankml.timing import Contender, take_turn
from bankml_kernels.matmul.kernel import Kernel
from bankml_kernels.runtime.memory import aligned_zeros

SHARES = 0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 0.875, 1.0
LEAST_GAIN = 1.05
_ROUNDS = 5
_STREAMED_BYTES, _MOST_COPIES = 128 << 20, 64

Timer = Callable[[], float]


def best_share(timer_for: Callable[[float], Timer]) -> float:
    """Climbs from none, while each share beats the last by LEAST_GAIN in every one of several paired rounds.

    The CPU's time falls with the share and the GPU's rises, so the first that does not is past the best.
    """
    best, best_timer = 0.0, timer_for(0.0)
    for share in SHARES:
        timer = timer_for(share)
        if not all(best_timer() > LEAST_GAIN * timer() for _ in range(_ROUNDS)):
            break
        best, best_timer = share, timer
    return best


def token_timer(blocks: np.ndarray, kernel: Kernel, threads: int) -> Timer:
    """One token through copies of the matrix, so that it streams. Launches and transfers are in the time."""
    copies = min(_MOST_COPIES, -(-_STREAMED_BYTES // blocks.nbytes))
    layers = [Linear(blocks, kernel.format, kernel, threads) for _ in range(copies)]
    x, out = aligned_zeros((1, layers[0].cols), np.float32), aligned_zeros((1, len(blocks)), np.float32)
    np.random.default_rng(0).standard_normal(dtype=np.float32, out=x)
    workspace: Workspace = {}
    program = compile_steps(
        [step for layer in layers for step in projection_steps([layer], x, [out], workspace)]
    )
    contender = Contender(kernel.name, program.run)
    program.run(threads)
    return lambda: take_turn(contender, threads).ns * 1e-9
