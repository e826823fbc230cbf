"""The record of a format that a user declares: by its sizes and levels, or by its functions."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bankml_kernels.formats.record import ONE, SUPERBLOCK, ZERO, Coded, Record, packed


def declared(
    name: str,
    type_id: int,
    block: int,
    bits: int,
    levels: tuple[int, ...],
    group: int,
    scale_bits: int,
    mins: bool,
) -> Coded:
    """A block is its codes, a scale for each group, a min for each, f16 d and f16 dmin, with no padding.

    Without `scale_bits` there are no scales, and every min is one. Scales have a sign unless there are mins.
    """
    scales_at, scale_bytes = block * bits // 8, block // group * scale_bits // 8
    d_at, offset = scales_at + scale_bytes * (1 + mins), 0 if mins else -(1 << scale_bits) // 2
    return Coded(
        name,
        type_id,
        block,
        d_at + 2 * (1 + mins),
        levels=levels,
        codes=packed(0, bits),
        scales=packed(scales_at, scale_bits, group, offset=offset) if scale_bits else ONE,
        mins=packed(scales_at + scale_bytes, scale_bits, group) if scale_bits and mins else ONE,
        d=packed(d_at, 16, block),
        dmin=packed(d_at + 2, 16, block) if mins else ZERO,
        activations="Q8_0" if block % SUPERBLOCK else "Q8_K",
    )


@dataclass(frozen=True, eq=False)
class Opaque(Record):
    """No terms describe it. `dequantise` takes uint8 (blocks, bytes a block) to (blocks, weights a block)."""

    dequantise: Callable[[np.ndarray], np.ndarray]
