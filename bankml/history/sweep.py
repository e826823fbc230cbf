"""Measures a grid, storing each cell as it ends, so that it can be resumed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from bankml.bench.records import parse_record
from bankml.errors import BankmlError
from bankml.history.archive import save_measured
from bankml.history.cell import Cell, run_cell
from bankml.history.cluster import Finished, run_on_cluster
from bankml.history.documents import Document, stored_document
from bankml.history.hosts import host_name
from bankml.history.setups import Setups, setup_here
from bankml.history.worklist import Worklist
from bankml.store import Store, Summary


@dataclass(frozen=True)
class Sweep:
    name: str
    cells: Sequence[Cell]
    store: Store
    every_host: bool
    setups: Setups = field(default_factory=Setups)  # filled in as it runs


def run_sweep(
    sweep: Sweep, redo_invalid: bool, scheduler: str | None, wait_seconds: float, tell: Callable[[str], None]
) -> int:
    """Returns how many cells failed. They are not stored, so the next sweep tries them again."""
    sweep.store.add([])  # a store that cannot be written should say so before the first cell, not after it
    here = {} if scheduler else setup_here(cell.model for cell in sweep.cells)
    if not scheduler:
        # Unless it is to cover several hosts, the sweep is of this setup, whatever its host was called then.
        sweep.setups.add(host_name() if sweep.every_host else Setups.ANY_HOST, here.values())
    done = [summary for summary in _stored(sweep) if summary.valid or not redo_invalid]
    work = Worklist(sweep.cells, map(_origin, done), sweep.every_host, sweep.setups)
    tell(f"Sweep {sweep.name!r} in {sweep.store.name}. Cells: {len(sweep.cells)}. Runs kept: {len(done)}.")
    finished = (
        run_on_cluster(scheduler, work, wait_seconds, tell) if scheduler else _run_here(work, here, tell)
    )
    failures = 0
    for cell, host, setup, outcome in finished:
        if outcome.status == "measured":
            record = parse_record(outcome.text, f"the run from {host}")
            run = save_measured(sweep.store, record, host, sweep.name, f"{cell.key} {setup}")
            tell(f"{host} measured {cell}: run {run.short_id}")
        else:
            failures += 1
            tell(f"{host} failed {cell}: {outcome.text}")
    return failures


def _run_here(work: Worklist, setup: dict[str, str], tell: Callable[[str], None]) -> Iterator[Finished]:
    host = host_name()
    while cell := work.take(host):
        tell(f"{host} starts {cell}")
        if (outcome := run_cell(cell.key)).status == "refused":
            raise BankmlError(f"{host} cannot measure: {outcome.text}")
        yield cell, host, setup[cell.model], outcome


def _origin(run: Summary) -> tuple[str, str, str]:
    """Its cell's key, its host, and that host's setup then."""
    key, _, setup = str(run.cell).rpartition(" ")
    return key, str(run.host), setup


def _stored(sweep: Sweep) -> list[Summary]:
    """The newest run of each cell, in the grid's order. One from before its host changed does not count."""
    places, newest = {cell.key: place for place, cell in enumerate(sweep.cells)}, {}
    for run in reversed(sweep.store.summaries(sweep=sweep.name)):
        key, host, setup = _origin(run)
        if key in places and sweep.setups.still_hold(host, setup):
            newest[places[key], host if sweep.every_host else ""] = run
    return [newest[slot] for slot in sorted(newest)]


def stored_runs(sweep: Sweep) -> Iterator[tuple[Cell, Document]]:
    cells = {cell.key: cell for cell in sweep.cells}
    for summary in _stored(sweep):
        document = stored_document(*sweep.store.get(summary.id))
        assert isinstance(document, Document)  # a sweep stores no other kind
        yield cells[_origin(summary)[0]], document
