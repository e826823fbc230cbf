"""Lists the tensors in a checkpoint's safetensors, and reads a few of their rows at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from bankml.errors import errors_as
from bankml.hub.hf_files import weight_files


@dataclass(frozen=True)
class Stored:
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def read(self, *where: int | slice) -> np.ndarray:
        # Opened for each piece, so that the pages already read leave this process.
        with _opened(self.path) as file:
            return np.asarray(file.get_slice(self.name)[where])


@dataclass(frozen=True)
class Matrix:
    """A tensor, or one `expert` of a stack."""

    stored: Stored
    expert: int | None = None
    transposed: bool = False

    def rows(self, wanted: np.ndarray) -> np.ndarray:
        """(len(wanted), all that follows). However they are scattered, it reads no more than that at once."""
        if (np.diff(wanted) == 1).all():
            return self._span(int(wanted[0]), int(wanted[-1]) + 1)
        stretches = (wanted - wanted.min()) // len(wanted)
        places = [np.flatnonzero(stretches == stretch) for stretch in np.unique(stretches)]
        parts = []
        for own in (wanted[place] for place in places):
            first = int(own.min())
            parts.append(self._span(first, int(own.max()) + 1)[own - first])
        return np.concatenate(parts)[np.argsort(np.concatenate(places))]

    def _span(self, start: int, stop: int) -> np.ndarray:
        lead = () if self.expert is None else (self.expert,)
        if self.transposed:
            return self.stored.read(*lead, slice(None), slice(start, stop)).T
        return self.stored.read(*lead, slice(start, stop)).reshape(stop - start, -1)


def stored_tensors(folder: Path) -> Iterator[Stored]:
    for path in weight_files(folder):
        with _opened(path) as file:
            views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 - not a mapping
            found = [Stored(path, name, tuple(v.get_shape()), v.get_dtype()) for name, v in views.items()]
        yield from found


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import ml_dtypes  # noqa: F401 - gives NumPy the bfloat16 that safetensors asks it for

    with errors_as(f"cannot read {path}", SafetensorError, OSError), safe_open(path, "numpy") as file:
        yield file
