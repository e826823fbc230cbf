"""The record that describes one matmul kernel."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bankml_kernels.activations import Q8, Activations
from bankml_kernels.runtime.memory import huge_empty

# Float orders that are more than a description.
GGML_ORDER = "ggml"  # the bits of ggml's x86 kernel
X86_ORDER = "ggml's on x86"  # which is not known to be that of its build for this CPU
GENERIC_ORDER = "generic"  # the order of ggml's portable dot product


def keep_layout(blocks: np.ndarray) -> np.ndarray:
    """A copy, so that weights as the file has them get the same huge pages as repacked ones."""
    weights = huge_empty(blocks.shape)
    weights[:] = blocks
    return weights


@dataclass(frozen=True)
class Kernel:
    """`pack` turns uint8 blocks (rows, bytes a row) into an array of tiles, each of `tile_rows` rows.

    `matvec(weights, x, out)` gets some of those tiles, one token prepared as `activations` says, and float32
    (tiles * tile_rows,) to fill. `matmul` gets the same with a first axis of tokens on `x` and `out`; without
    one, `matvec` is run for each token. Threads are given different tiles, so a kernel never sees them.
    """

    name: str
    format: str
    matvec: Callable[..., None]
    matmul: Callable[..., None] | None = None
    pack: Callable[[np.ndarray], np.ndarray] = keep_layout
    tile_rows: int = 1
    activations: Activations = Q8
    features: frozenset[str] = frozenset()
    order: str = "its own"
    matmul_tiles: int = 1  # the fewest that are worth a call of `matmul`

    def __repr__(self) -> str:
        return f"<Kernel {self.format} {self.name}>"
