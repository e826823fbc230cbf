"""Which lengths a session's states can go on from, and copies of those that cannot be rewound."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from bankml.model.states import Ring, distinct

MOST_KEPT, MOST_BYTES = 32, 512 << 20  # but the newest is kept whatever its size
LONGEST_GAP = 64  # in tokens, while decoding


class Checkpoints:
    """A KV cache needs none: what it holds past the last token is never read. A ring goes back until it meets
    cells that it has reused, and an array, such as a gated delta layer's, does not go back at all.

    `_valid` never claims too much, even between two statements, so an interrupt needs no undoing.
    """

    def __init__(self, states: Sequence[Any]) -> None:
        self._arrays = [state for state in states if isinstance(state, np.ndarray)]
        self._rings = [state for state in distinct(states) if isinstance(state, Ring)]
        self._are_needed = bool(self._arrays or self._rings)
        self._valid = range(1 if self._are_needed else sys.maxsize)
        self._kept: dict[int, list[np.ndarray]] = {}

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for saved in self._kept.values() for array in saved)

    def latest(self, length: int) -> int:
        """The longest start of `length` tokens that can be restored."""
        return length if length in self._valid else max((n for n in self._kept if n <= length), default=0)

    def restore(self, length: int) -> None:
        """To what `latest` offered."""
        if length not in self._valid:
            self._valid = range(0)
            for place, part in enumerate(self._parts(length)):
                part[...] = self._kept[length][place] if length else 0
            self._valid = range(length, length + 1)

    def before_pass(self, start: int, end: int) -> None:
        """Tokens from `start` are about to be written. Later checkpoints are of tokens that are gone."""
        if self._are_needed:
            self._kept = {length: saved for length, saved in self._kept.items() if length <= start}
            reaches = [ring.shortest(end) for ring in self._rings] + [end] * bool(self._arrays)
            self._valid = range(max(self._valid.start, *reaches), start + 1)

    def after_pass(self, end: int) -> None:
        if self._are_needed:
            self._valid = range(self._valid.start, end + 1)

    def keep(self, length: int) -> None:
        if not self._are_needed or not length or length in self._kept:
            return
        parts = self._parts(length)
        room = MOST_BYTES - sum(part.nbytes for part in parts)
        while self._kept and (len(self._kept) >= MOST_KEPT or self.nbytes > room):
            # The one that leaves the smallest gap goes, so those that stay span the whole context.
            lengths = [0, *sorted(self._kept), max(length, *self._kept)]
            gaps = zip(np.subtract(lengths[2:], lengths[:-2]), lengths[1:-1], strict=True)
            del self._kept[min(gaps)[1]]
        self._kept[length] = [part.copy() for part in parts]

    def _parts(self, length: int) -> list[np.ndarray]:
        return [*self._arrays, *(part for ring in self._rings for part in ring.seen_after(length))]
