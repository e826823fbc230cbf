"""A sweep's grid, and which of its cells are still to be measured."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import product

from bankml.bench.options import MAX_TOKENS
from bankml.conformance.kernel_files import KernelFile, names_a_file
from bankml.errors import BankmlError
from bankml.history.cell import Cell, code_version
from bankml.history.model_state import located
from bankml.history.own_kernels import own_kernels
from bankml.history.setups import Setups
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
    # A path is made absolute, as workers start elsewhere.
    names = tuple(
        dict.fromkeys(str(KernelFile.named(name)) if names_a_file(name) else name.lower() for name in kernels)
    )
    code, own = code_version(), own_kernels(names, models)
    cells = (
        Cell(model, names, count, depth, quick, code, state, own)
        for (model, state), count, depth in product(map(located, models), counts, starts)
    )
    return list(dict.fromkeys(cells))


class Worklist:
    """`done` holds the key, the host and the host's setup for each run that the store has already."""

    def __init__(
        self,
        cells: Sequence[Cell],
        done: Iterable[tuple[str, str, str]],
        every_host: bool,
        setups: Setups | None = None,
    ) -> None:
        self.cells, self.every_host, self.setups = cells, every_host, setups or Setups()
        self._keys, self._done = [cell.key for cell in cells], list(done)
        self._taken = set[tuple[str, str]]()
        self._attempts = Counter[tuple[str, str]]()

    def waiting(self, host: str) -> list[Cell]:
        """These can grow, when a host turns out to have changed since it measured some."""
        kept = {self._slot(key, by) for key, by, setup in self._done if self.setups.still_hold(by, setup)}
        filled = kept | self._taken
        keyed = zip(self._keys, self.cells, strict=True)
        return [cell for key, cell in keyed if self._slot(key, host) not in filled]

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
