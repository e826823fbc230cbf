"""What the IQ1 to IQ3 types share."""

import numpy as np
from gguf import quants

from bankml_kernels.formats.record import SIGN
from bankml_kernels.runtime.jit import inline


def grid_of(name: str) -> np.ndarray:
    """(entries, 4 or 8): the place of each of ggml's values among the few that the grid uses."""
    kind = getattr(quants, name)
    kind.init_grid()
    return np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape)).astype(np.uint8)


def with_signs(plus: tuple[int, ...], minus: tuple[int, ...] | None = None) -> tuple[int, ...]:
    """The levels of a grid's values when their sign bit is clear, and then when it is set."""
    sides = plus, minus or tuple(-level for level in plus)
    return tuple(side[min(place, len(side) - 1)] for side in sides for place in range(SIGN))


@inline
def even_sign(seven: int, i: int) -> int:
    """Seven signs of eight are stored. The last makes the count of negative ones even."""
    if i % 8 < 7:
        return seven >> i % 8 & 1
    odd = seven ^ seven >> 4
    odd ^= odd >> 2
    return (odd ^ odd >> 1) & 1
