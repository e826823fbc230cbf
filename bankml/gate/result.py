"""A finished gate, as text, a table and a report."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import pandas as pd

from bankml.files import file_or_inside
from bankml.gate.records import MAX_GATE_BYTES, GateRecord, Row, to_json
from bankml.outputs import json_kind
from bankml.parsing import read_versioned
from bankml.report.document import (
    Block,
    Document,
    Facts,
    Heading,
    Notice,
    Paragraph,
    Table,
    printable,
    to_html_fragment,
)
from bankml.report.export import ReportFiles
from bankml.report.provenance import machine_rows, provenance_blocks, software_rows
from bankml.report.setting import machine_facts

RECORD_FILE = "gate.json"
_RECORD = json_kind("gate record", "version", "rows", "models", "machine", "software")
FILES = ReportFiles("gate", "The gate", {RECORD_FILE: _RECORD})


@dataclass(frozen=True, repr=False)
class GateResult:
    """Everything here is derived from `record`, which gate.json stores."""

    record: GateRecord

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "GateResult":
        """From a gate.json, or the folder that holds one."""
        path = file_or_inside(path, RECORD_FILE)
        return cls(read_versioned(GateRecord, path, MAX_GATE_BYTES, "gate record"))

    @property
    def rows(self) -> dict[str, Row]:
        return {row.name: row for row in self.record.rows}

    @property
    def passed(self) -> bool:
        """Whether every row that was asked for ran and passed."""
        return {row.status for row in self.record.rows} == {"passed"}

    @property
    def table(self) -> pd.DataFrame:
        rows = [asdict(row) | {"status": row.status} for row in self.record.rows]
        return pd.DataFrame(rows, columns=["name", "passed", "total", "status", "not_run"])

    @property
    def verdict(self) -> str:
        rows = self.record.rows
        sentences = [f"{sum(row.status == 'passed' for row in rows)} of {len(rows)} rows passed."]
        for status, word in ("FAILED", "Failed"), ("not run", "Not run"):
            if names := [row.name for row in rows if row.status == status]:
                sentences.append(f"{word}: {', '.join(names)}.")
        if left_out := len(self.record.left_out):
            sentences.append(f"{left_out} more {'was' if left_out == 1 else 'were'} not asked for.")
        return " ".join(sentences)

    def export(self, folder: str | os.PathLike[str]) -> Path:
        """Writes gate.json, gate.html and gate.md, and returns the page's path."""
        document = self._document(*_details(self.record), *_provenance(self.record))
        return FILES.write(Path(folder).expanduser(), document, {RECORD_FILE: to_json(self.record)})

    def __str__(self) -> str:
        width = max((len(row.name) for row in self.record.rows), default=0)
        lines = [
            f"{row.name:<{width}}  {_count(row):>18}  {row.status}{': ' * bool(_why(row))}{_why(row)}"
            for row in self.record.rows
        ]
        return "\n".join(map(printable, [*lines, self.verdict]))

    def __repr__(self) -> str:
        return f"<GateResult: {printable(self.verdict)}>"

    def _repr_html_(self) -> str:
        return to_html_fragment(self._document())

    def _document(self, *more: Block) -> Document:
        record, models = self.record, self.record.models
        subject = f": {models[0].name} {'+'.join(models[0].formats)}" if models else ""
        rows = [(row.name, row.status, _count(row), row.claim) for row in record.rows]
        headers, failed = ("Row", "Result", "Count", "Claim"), [row.status == "FAILED" for row in record.rows]
        summary = Table(headers, rows, (False, False, True, False), failed=_numbers(failed))
        outcome = (
            Notice("Failed.", self.verdict, severe=True)
            if any(failed)
            else Paragraph(self.verdict, lead=True)
        )
        cpu, build = machine_facts(record.machine, record.software, [record.threads])
        names = ", ".join(f"{model.name} {'+'.join(model.formats)}" for model in models)
        facts = [cpu, *[("Models", names)] * bool(names), build]
        facts += [("Left out", ", ".join(record.left_out))] * bool(record.left_out)
        blocks = outcome, *_notices(record), Facts(facts), summary, *more
        return Document(f"The gate{subject}", blocks)


def _numbers(marks: Iterable[bool]) -> set[int]:
    return {number for number, marked in enumerate(marks) if marked}


def _count(row: Row) -> str:
    return "-" if row.not_run is not None else f"{row.passed:,} of {row.total:,}"


def _why(row: Row) -> str:
    misses = (f"{tally.subject}: {tally.first_miss}" for tally in row.tallies if tally.first_miss)
    return row.not_run or next(misses, "")


def _notices(record: GateRecord) -> Iterator[Notice]:
    for row in record.rows:
        if row.status != "passed":
            yield Notice(f"{row.name}: {row.status}.", _why(row), severe=row.status == "FAILED")
    if record.kernels:
        swaps = ", ".join(f"{name} for {target}" for target, name in record.kernels.items())
        yield Notice("Other kernels.", f"In place of the exact ones: {swaps}.")
    if record.models and record.models[0].synthetic:
        yield Notice("Synthetic weights.", "They are seeded random numbers, not those of a trained model.")


def _details(record: GateRecord) -> Iterator[Block]:
    rows = [
        (row.name, f"{tally.passed:,} of {tally.total:,}", tally.subject, tally.first_miss or "")
        for row in record.rows
        for tally in row.tallies
    ]
    columns = 4 if any(row[3] for row in rows) else 3
    headers, numeric = ("Row", "Count", "Subject and kernels", "First miss"), (False, True, False, False)
    failed = _numbers(tally.passed < tally.total for row in record.rows for tally in row.tallies)
    yield Heading("Each row's parts")
    yield Table(headers[:columns], [row[:columns] for row in rows], numeric[:columns], failed=failed)


def _provenance(record: GateRecord) -> Iterator[Block]:
    seconds = sum(row.seconds for row in record.rows)
    rows = [
        *((f"{m.name} {'+'.join(m.formats)}", f"{m.architecture}, sha256 {m.sha256}") for m in record.models),
        ("Run", f"{record.created}, in {seconds:.0f} s"),
        ("Threads", str(record.threads)),
        *machine_rows(record.machine),
        *software_rows(record.software),
    ]
    return provenance_blocks(rows)
