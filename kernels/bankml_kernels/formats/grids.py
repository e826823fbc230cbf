"""What the IQ1 to IQ3 types share."""

from typing import Any

import numpy as np
from gguf import quants

from bankml_kernels.formats.record import SIGN, SUPERBLOCK, Coded, Field, bits_at, packed
from bankml_kernels.runtime.jit import inline


def grid_record(name: str, type_id: int, block_bytes: int, **terms: Any) -> Coded:
    """A superblock that starts with an f16, on ggml's grid of that name. `terms` are the record's others.

    Its grid is (entries, 4 or 8): the place of each of ggml's values among the few that the grid uses.
    """
    kind = getattr(quants, name)
    kind.init_grid()
    grid = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape)).astype(np.uint8)
    terms.setdefault("levels", with_signs(kind.grid_map))
    d = packed(0, 16, SUPERBLOCK)
    return Coded(name, type_id, SUPERBLOCK, block_bytes, grid=grid, d=d, activations="Q8_K", **terms)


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


def signs_and_scales(at: int, apart: int) -> tuple[Field, Field]:
    """For each 32 weights, a word of four times seven signs and a scale. Words are `apart` bytes apart."""
    scales_at = at + 3

    @inline
    def sign(block: np.ndarray, i: int) -> int:
        return even_sign(bits_at(block, at + apart * (i // 32), 7 * (i // 8 % 4), 7), i)

    @inline
    def scale(block: np.ndarray, group: int) -> int:
        return block[scales_at + apart * group] >> 4

    return Field(1, 1, sign), Field(4, 32, scale, step=2, offset=1)
