"""Copies of the states that cannot be rewound, such as a convolution's, by how many tokens they follow."""

from collections.abc import Sequence
from typing import Any

import numpy as np

MOST_KEPT = 32  # LFM2.5-2.6B's take 360 kB each
LONGEST_GAP = 64  # in tokens, while decoding
Snapshot = tuple[np.ndarray, dict[int, np.ndarray]]  # the states, and the checkpoints


class Checkpoints:
    """A KV cache needs none: what it holds past the last token is never read. Other states are arrays."""

    def __init__(self, states: Sequence[Any]) -> None:
        self._states = [state for state in states if isinstance(state, np.ndarray)]
        self._fresh = self.copy()
        self._kept: dict[int, np.ndarray] = {}

    def copy(self) -> np.ndarray:
        return np.array(self._states)

    def snapshot(self) -> Snapshot:
        return self.copy(), self._kept.copy()

    def put_back(self, snapshot: Snapshot) -> None:
        self._load(snapshot[0])
        self._kept = snapshot[1].copy()

    def keep(self, length: int) -> None:
        if self._states:
            self._kept[length] = self.copy()
        if len(self._kept) > MOST_KEPT:
            # The one that leaves the smallest gap goes, so those that stay span the whole context.
            lengths = [0, *sorted(self._kept)]
            gaps = zip(np.subtract(lengths[2:], lengths[:-2]), lengths[1:-1], strict=True)
            del self._kept[min(gaps)[1]]

    def latest(self, length: int) -> int:
        """The longest start of `length` tokens that can be restored."""
        return max((kept for kept in self._kept if kept <= length), default=0) if self._states else length

    def restore(self, length: int) -> None:
        """To what `latest` offered. Later checkpoints are of tokens that are gone."""
        self._load(self._kept.get(length, self._fresh))
        self._kept = {kept: values for kept, values in self._kept.items() if kept <= length}

    def _load(self, saved: np.ndarray) -> None:
        for state, values in zip(self._states, saved, strict=True):
            state[...] = values
