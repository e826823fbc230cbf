"""What the runner takes, and what it gives back."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

Role = Literal["ours", "ggml", "historical", "floor", "peer"]


class Turn(NamedTuple):
    ns: int
    result: Any  # what the slice returned


@dataclass(frozen=True)
class Sample:
    """One contender's pass in one round: for each of its slices, the turns that count."""

    slices: tuple[tuple[Turn, ...], ...]

    @property
    def ns(self) -> int:
        return round(sum(sum(turn.ns for turn in turns) / len(turns) for turns in self.slices))

    @property
    def result(self) -> Any:
        """Of the last slice."""
        return self.slices[-1][-1].result

    def mean(self, split: Callable[[int, Any], np.ndarray] = lambda place, result: result) -> np.ndarray:
        """Of each slice's results, which `split` makes arrays of, joined along their last axis."""
        each = ([split(place, turn.result) for turn in turns] for place, turns in enumerate(self.slices))
        return np.concatenate([np.mean(arrays, axis=0) for arrays in each], axis=-1)


@dataclass(frozen=True)
class Contender:
    """One side of a race, ready to run. `run`, `warm_up` and `turn` take the number of threads."""

    label: str
    run: Callable[[int], Any]  # the next slice of its pass; after the last comes the first again
    # Untimed, just before each slice. It gets the threads spinning, as they are between two real tokens.
    warm_up: Callable[[int], object] | None = None
    turn: Callable[[int], AbstractContextManager[Any]] = nullcontext  # entered around both
    slices: int = 1  # in a pass. Rivals have as many each, and the same work in each.
    is_rival: bool = True  # otherwise it only bounds the rivals, and runs once a round
    # From what `run` returned: the slice without the Python around it, if only that is to be charged.
    native_seconds: Callable[[Any], float] | None = None
    # From a slice's place and result: its matmuls' seconds, then their preparations' if timed apart.
    split: Callable[[int, Any], np.ndarray] | None = None
    output: Callable[[int], np.ndarray] | None = None  # of the matmul at this place: float32 (tokens, rows)
    streamed: Sequence[np.ndarray] = ()  # its own copies of what it reads, whose pages may be exchanged
    # The rest is stored with its samples.
    role: Role = "ours"
    kernels: dict[str, str] = field(default_factory=dict)
    bytes_read: int = 0
    repeats: int = 1
    timed_rows: tuple[int, ...] = ()
    gpu_shares: tuple[float, ...] = ()
