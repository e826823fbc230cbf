"""Hands a sweep's cells to the workers of a Dask cluster, one cell to a host at a time.

Dask would place tasks by its workers' free threads, so each cell is tied to a worker here instead.
Workers send back their run.json, and never see the store or its password.
"""

import json
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from bankml.errors import BankmlError, errors_as
from bankml.history.cell import Cell, Outcome, run_cell
from bankml.history.setups import ask_setup
from bankml.history.worklist import MAX_ATTEMPTS, Worklist

if TYPE_CHECKING:
    from distributed import Client, Future

_POLL_SECONDS = 0.5
_FETCH_SECONDS = 10
Finished = tuple[Cell, str, str, Outcome]  # with the host that measured it, and its setup


def run_on_cluster(
    address: str, work: Worklist, wait_seconds: float, tell: Callable[[str], None]
) -> Iterator[Finished]:
    try:
        from distributed import Client
    except ImportError:
        raise BankmlError('--scheduler needs Dask: pip install "bankml[cluster]"') from None
    with errors_as(f"cannot reach a Dask scheduler at {address}", OSError, ValueError, TypeError):
        client = Client(address, timeout=max(_FETCH_SECONDS, wait_seconds), set_as_default=False)
    with client:
        dispatcher, active = _Dispatcher(client, work, tell), time.monotonic()
        while True:
            yield from dispatcher.step()
            if dispatcher.busy():
                active = time.monotonic()
            elif not (waiting := dispatcher.waiting()):
                return
            elif time.monotonic() - active > wait_seconds:
                raise BankmlError(
                    f"no usable worker came in {wait_seconds:g} s, with {waiting} of the cells still to "
                    "measure; start one, and run the same command to resume"
                )
            time.sleep(_POLL_SECONDS)


@dataclass(frozen=True)
class _Job:
    cell: Cell
    worker: str
    setup: str
    future: "Future"


@dataclass
class _Dispatcher:
    client: "Client"
    work: Worklist
    tell: Callable[[str], None]
    asked: dict[str, "Future"] = field(default_factory=dict)  # workers that are yet to describe their host
    hosts: dict[str, str | None] = field(default_factory=dict)  # by worker; None if it cannot be used
    setups: dict[str, dict[str, str]] = field(default_factory=dict)  # by worker, then by model
    seen: set[str] = field(default_factory=set)  # hosts, lost ones too
    jobs: dict[str, _Job] = field(default_factory=dict)  # by host

    def step(self) -> Iterator[Finished]:
        try:
            workers = set(self.client.nthreads())
        except (OSError, RuntimeError) as error:
            raise BankmlError("the scheduler has gone; run the same command to resume") from error
        self._meet(workers)
        for host, job in list(self.jobs.items()):
            if outcome := self._collect(host, job, job.worker in workers):
                yield job.cell, host, job.setup, outcome
        for worker, name in self.hosts.items():
            if name and name not in self.jobs and (cell := self.work.take(name)):
                setup = self.setups[worker][cell.model]
                self.jobs[name] = _Job(cell, worker, setup, self._submit(worker, run_cell, cell.key))
                self.tell(f"{name} starts {cell}, on {worker}")

    def busy(self) -> bool:
        """A worker's answer can show that the runs from its host are stale, so it is waited for."""
        return bool(self.jobs or self.asked)

    def waiting(self) -> int:
        hosts = self.seen if self.work.every_host and self.seen else {""}
        return sum(len(self.work.waiting(host)) for host in hosts)

    def _submit(self, worker: str, function: Callable[..., Any], *arguments: Any) -> "Future":
        return self.client.submit(function, *arguments, workers=[worker], pure=False)

    def _meet(self, workers: set[str]) -> None:
        self.hosts = {worker: host for worker, host in self.hosts.items() if worker in workers}
        self.asked = {worker: future for worker, future in self.asked.items() if worker in workers}
        for worker in sorted(workers - {*self.hosts, *self.asked}):
            models = list(dict.fromkeys(cell.model for cell in self.work.cells))
            self.asked[worker] = self._submit(worker, ask_setup, models, self.work.cells[0].code)
        for worker, future in list(self.asked.items()):
            try:
                if (answer := _result(future)) is None:
                    continue
                self._admit(worker, *answer)
            except Exception as error:  # whatever the worker raised: most likely, it has no bankml
                self.hosts[worker] = None
                self.tell(f"leaving out {worker}: {error!r}")
            del self.asked[worker]

    def _admit(self, worker: str, host: str, setup: Outcome) -> None:
        self.seen.add(host)
        if setup.status == "measured":
            self.hosts[worker], self.setups[worker] = host, json.loads(setup.text)
            self.work.setups.add(host, self.setups[worker].values())
        else:
            self.hosts[worker] = None
            self.tell(f"leaving out {worker} on {host}: {setup.text}")

    def _collect(self, host: str, job: _Job, alive: bool) -> Outcome | None:
        """None while the job runs, and if its cell is put back."""
        from distributed import KilledWorker

        try:
            outcome = _result(job.future) if alive else None
        except (KilledWorker, CancelledError):
            outcome, alive = None, False
        except Exception as error:  # whatever the worker raised
            outcome = Outcome("failed", repr(error))
        if outcome is None and alive:
            return None
        del self.jobs[host]  # Dask forgets a task once its future is dropped
        if outcome is None:
            self.tell(f"{host} lost {job.worker} during {job.cell}")
            if not self.work.retry(job.cell, host):
                return Outcome("failed", f"its worker was lost {MAX_ATTEMPTS} times")
        elif outcome.status == "refused":
            self.tell(f"leaving out {job.worker} on {host}: {outcome.text}")
            self.hosts[job.worker] = None
            self.work.put_back(job.cell, host)
            return None
        return outcome


def _result(future: "Future") -> Any:
    """None until there is one. Its worker can still die before it is fetched, and then it never comes."""
    try:
        return future.result(timeout=_FETCH_SECONDS) if future.done() else None
    except TimeoutError:
        return None
