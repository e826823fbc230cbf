"""What a block keeps of the tokens so far: a KV cache, a ring, or an array that every token overwrites."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bankml_kernels.ops.cache import TILE
from bankml_kernels.ops.quantised_cache import AnyCache

# llama.cpp's batch. Attention's float order depends on it, so `exact` must split a prompt alike.
BATCH_TOKENS = 512


@dataclass(frozen=True, eq=False)
class Ring:
    """A KV cache with room for a window and a batch. A new token takes the cell of one that has left."""

    cache: AnyCache
    window: int

    def shortest(self, written: int) -> int:
        """The fewest tokens that it can go back to, once it has held so many."""
        lost = -(-written // TILE) - len(self.cache.keys)
        return lost * TILE + self.window - 1 if lost > 0 else 0

    def seen_after(self, length: int) -> list[np.ndarray]:
        """Views of the tiles that the next token reads."""
        first, end = max(0, length + 1 - self.window) // TILE, -(-length // TILE)
        start, tiles = first % len(self.cache.keys), len(self.cache.keys)
        spans = slice(start, start + end - first), slice(max(0, start + end - first - tiles))
        return [array[span] for array in (self.cache.keys, self.cache.values) for span in spans]


def cache_in(state: AnyCache | Ring) -> AnyCache:
    return state.cache if isinstance(state, Ring) else state


def distinct(states: Sequence[Any]) -> list[Any]:
    """Blocks may share a cache."""
    return list({id(state): state for state in states}.values())
