"""A sweep's grid, and which of its cells are still to be measured."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import product
from pathlib import Path

from bankml.bench.options import MAX_TOKENS
from bankml.errors import BankmlError
from bankml.history.cell import Cell, code_version
from bankml.matmul.threads import resolve_threads

MAX_CELLS = 10_000
MAX_ATTEMPTS = 3  # a cell that takes its worker down with it must not go on to every other


def grid(
    models: Sequence[str],
    kernels: Sequence[str],
    threads: Sequence[int] | None,
    depths: Sequence[int] | None,
    quick: bool,
) -> list[Cell]:
    counts = [resolve_threads(count) for count in threads] if threads else [None]
    if unfit := [depth for depth in depths or () if not 0 <= depth <= MAX_TOKENS]:
        raise BankmlError(f"a depth is from 0 to {MAX_TOKENS:,} tokens, not {unfit[0]}")
    starts: Sequence[int | None] = depths or [None]
    if (size := len(models) * len(counts) * len(starts)) > MAX_CELLS:
        raise BankmlError(f"this grid has {size:,} cells, and a sweep can have {MAX_CELLS:,}")
    names, code = tuple(dict.fromkeys(name.lower() for name in kernels)), code_version()
    cells = (
        Cell(model, names, count, depth, quick, code, state)
        for (model, state), count, depth in product(map(_located, models), counts, starts)
    )
    return list(dict.fromkeys(cells))


def _located(source: str) -> tuple[str, str]:
    """A local model's absolute path, as workers start elsewhere, and a digest of its sizes and times."""
    for place in filter(None, (source, source.rpartition(":")[0])):
        if os.path.exists(expanded := os.path.expanduser(place)):  # noqa: PTH110, PTH111 (these never raise)
            path = Path(expanded).absolute()
            files = sorted(file for file in (path, *path.glob("[!.]*")) if file.is_file())
            state = ascii([(file.stat().st_size, file.stat().st_mtime_ns) for file in files])
            return f"{path}{source.removeprefix(place)}", hashlib.sha256(state.encode()).hexdigest()[:12]
    return source, ""


class Worklist:
    """`done` holds the key and the host of each cell that the store has already."""

    def __init__(self, cells: Sequence[Cell], done: Iterable[tuple[str, str]], every_host: bool) -> None:
        self.every_host = every_host
        self._cells = {cell.key: cell for cell in cells}
        self._taken = {self._slot(key, host) for key, host in done}
        self._attempts = Counter[tuple[str, str]]()

    def waiting(self, host: str) -> list[Cell]:
        return [cell for key, cell in self._cells.items() if self._slot(key, host) not in self._taken]

    def take(self, host: str) -> Cell | None:
        cell = next(iter(self.waiting(host)), None)
        if cell:
            self._taken.add(self._slot(cell.key, host))
        return cell

    def put_back(self, cell: Cell, host: str) -> None:
        self._taken.remove(self._slot(cell.key, host))

    def retry(self, cell: Cell, host: str) -> bool:
        """Puts back a cell whose worker was lost, unless that has happened too often."""
        slot = self._slot(cell.key, host)
        self._attempts[slot] += 1
        if again := self._attempts[slot] < MAX_ATTEMPTS:
            self.put_back(cell, host)
        return again

    def _slot(self, key: str, host: str) -> tuple[str, str]:
        return key, host if self.every_host else ""
