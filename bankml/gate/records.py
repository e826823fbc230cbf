"""What a run of the gate returns, and gate.json stores."""

from dataclasses import dataclass
from typing import Literal

from bankml.bench.records import Count, Machine, Real, Software
from bankml.parsing import dump_json

MAX_GATE_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Tally:
    """One part of a row, such as one model. `subject` names it, and the kernels that ran."""

    subject: str
    passed: Count
    total: Count
    first_miss: str | None


@dataclass(frozen=True)
class Row:
    """If it did not run, `not_run` says why, `passed` is 0, and `total` is the fewest that it would count."""

    name: str
    passed: Count
    total: Count
    not_run: str | None
    claim: str
    tallies: tuple[Tally, ...]
    seconds: Real

    @property
    def status(self) -> Literal["passed", "FAILED", "not run"]:
        if self.not_run is not None:
            return "not run"
        return "passed" if 0 < self.passed == self.total else "FAILED"


@dataclass(frozen=True)
class GatedModel:
    name: str
    architecture: str
    formats: tuple[str, ...]  # of its matrices
    synthetic: bool
    sha256: str


@dataclass(frozen=True)
class GateRecord:
    version: Literal[1]
    rows: tuple[Row, ...]
    left_out: tuple[str, ...]  # the rows that were not asked for
    created: str
    threads: Count
    kernels: dict[str, str]  # what was asked for in place of "exact"
    models: tuple[GatedModel, ...]
    machine: Machine
    software: Software


def to_json(record: GateRecord) -> bytes:
    return dump_json(record, indent=1)
