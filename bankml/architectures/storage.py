"""How a checkpoint stores one of GGUF's tensors. `bankml.hub` reads it accordingly, a piece at a time."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

EXPERT = "{expert}"  # in the name of a tensor of which each expert has its own
# A model that also sees or hears has its language model under one of these.
WRAPPED_PREFIXES = {
    "model.language_model.": "model.",
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
}
Order = Callable[[np.ndarray], np.ndarray]  # from indices in GGUF to those in the checkpoint

_LAYER = re.compile(r"(?:^|\.)blk\.(\d{1,9})\.")


@dataclass(frozen=True)
class Storage:
    name: str
    shape: tuple[int, ...]  # as stored, and counted in weights
    transposed: bool = False  # each matrix is. `rows` and `columns` count after that is undone.
    rows: Order | None = None  # of each matrix
    columns: Order | None = None  # a vector is one row
    values: Callable[[np.ndarray], np.ndarray] | None = None  # from the stored ones to GGUF's
    is_mxfp4: bool = False  # as two tensors, with "_blocks" and "_scales" after the name

    def with_outputs(self, order: Order) -> "Storage":
        """Reorders a matrix's rows, or the numbers of a vector that has one for each row."""
        return replace(self, columns=order) if len(self.shape) == 1 else replace(self, rows=order)


def one_more(weights: np.ndarray) -> np.ndarray:
    """For a norm that scales by 1 + weight. GGUF stores the sum."""
    return weights + np.float32(1)


def swapped(outer: int, inner: int, run: int = 1, start: int = 0) -> Order:
    """From `start` on, each group that is stored as (outer, inner, run) becomes (inner, outer, run)."""

    def order(indices: np.ndarray) -> np.ndarray:
        place = (indices - start) % (outer * inner * run)
        j, i, k = np.unravel_index(place, (inner, outer, run))
        return np.where(indices < start, indices, indices - place + (i * inner + j) * run + k)

    return order


def place_of(tensor: str) -> tuple[int | None, str]:
    """Its layer, and its name within that: (3, "ffn_up") for "blk.3.ffn_up.weight"."""
    match, name = _LAYER.search(tensor), tensor.removesuffix(".weight")
    return (int(match[1]), name[match.end() :]) if match else (None, name)


def kind_of(tensor: str) -> str:
    """As "ffn_up" is of "blk.3.ffn_up.weight"."""
    return tensor.split(".")[2 if tensor.startswith("blk.") else 0]
