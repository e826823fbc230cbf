"""What a run of the gate returns, and gate.json stores."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from bankml.bench.records import Count, Machine, Real, Software
from bankml.errors import BankmlError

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


_GATE = TypeAdapter(GateRecord)


def to_json(record: GateRecord) -> bytes:
    return _GATE.dump_json(record, indent=1) + b"\n"


def read_record(path: Path) -> GateRecord:
    try:
        if path.stat().st_size > MAX_GATE_BYTES:
            raise BankmlError(
                f"{path} is over {MAX_GATE_BYTES // 2**20} MiB, too large to be a gate's record"
            )
        return _GATE.validate_json(path.read_text(encoding="utf-8-sig"), strict=True)
    except OSError as error:
        raise BankmlError(f"cannot read {path}: {error.strerror}") from error
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the file"
        raise BankmlError(f"{path} is not a version 1 record of a gate: {where!r}: {first['msg']}") from error
    except UnicodeError as error:
        raise BankmlError(f"{path} is not UTF-8 text") from error
