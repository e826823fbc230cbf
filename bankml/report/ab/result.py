"""`bankml.ab` and the AbRun that it returns."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd

from bankml import outputs
from bankml.bench.ab import measure
from bankml.bench.ab.judging import wrong_builds
from bankml.bench.ab.records import AFTER, BEFORE, AbRecord, parse_record
from bankml.bench.options import check_limit
from bankml.bench.records import MAX_RUN_BYTES, to_json
from bankml.bench.statistics import Ratio
from bankml.errors import BankmlError
from bankml.files import file_or_inside, read_text
from bankml.outputs import json_kind, text_kind
from bankml.report.ab import opening, page, plot, tables
from bankml.report.ab.wording import change_cell, row_name
from bankml.report.canvas import Plot
from bankml.report.document import to_html_fragment
from bankml.report.export import ReportFiles
from bankml.report.frames import to_csv
from bankml.report.markdown import to_markdown
from bankml.report.plain import to_text
from bankml.report.shown import returning

RECORD_FILE, _TABLE_FILE = "ab.json", "speedups.csv"  # a benchmark's report has an ab.csv
FILES = ReportFiles(
    "ab",
    page.TITLE,
    {
        RECORD_FILE: json_kind("A/B run", "kind", "version", "builds", "checks", "races"),
        _TABLE_FILE: text_kind("A/B run's table", "format,batch,kind,rows,cols,speedup,"),
    },
)


@dataclass(frozen=True, repr=False)
class AbRun:
    """Two builds, compared. Everything is derived from `record`, which ab.json stores."""

    record: AbRecord

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "AbRun":
        """From an ab.json, or the folder that holds one."""
        path = file_or_inside(path, RECORD_FILE)
        return cls(parse_record(read_text(path, MAX_RUN_BYTES), str(path)))

    @property
    def speedup(self) -> Ratio | None:
        """AFTER's speed over BEFORE's in a token's matmuls; without a model, the mean over the types.

        None if a build is wrong, or failed in any of a model's types.
        """
        return tables.matmul_speedup(self.record)

    @property
    def same_bits(self) -> bool | None:
        """In every product and logit that both computed; None if there was none."""
        return tables.same_bits(self.record)

    @property
    def wrong(self) -> dict[str, str]:
        """Why "BEFORE" or "AFTER" gets no speed."""
        return wrong_builds(self.record.checks, self.record.model_check)

    @property
    def invalid_reasons(self) -> tuple[str, ...]:
        return self.record.invalid_reasons

    @property
    def table(self) -> pd.DataFrame:
        """A row for each type, batch size and kind of tensor, and for the whole model."""
        return self._rows.copy()

    @property
    def verdict(self) -> str:
        """The first screen, as text."""
        return to_text(opening.blocks(self.record, self._rows))

    @property
    def markdown(self) -> str:
        """For the pull request."""
        return to_markdown(page.document(self.record, self._rows, with_plot=False))

    @property
    def faults(self) -> list[str]:
        """Where AFTER is wrong, crashed or hung."""
        found = [f"{AFTER} is wrong: {self.wrong[AFTER]}"] if AFTER in self.wrong else []
        found += [
            f"both builds are wrong in {check.format}: {check.failures[AFTER][0]}"
            for check in self.record.checks
            if check.is_inherited
        ]
        lost = (loss for loss in self.record.losses if loss.is_failure and loss.build == AFTER)
        return found + [f"{AFTER} failed in {loss.subject}: {loss.reason}" for loss in lost]

    def regressions(self, below: float) -> list[str]:
        """Why AFTER fails a check: its `faults`, and each total that is slower and under `below`."""
        totals = self._totals(below)
        slower = totals[totals["is_regression"]].to_dict("records")
        found = self.faults + [f"{row_name(row)}: {change_cell(row)}" for row in slower]
        is_unjudged = totals["speedup_high"].isna().all() and BEFORE not in self.wrong
        return found or ["nothing was compared"] * bool(is_unjudged)

    def unresolved(self, below: float) -> list[str]:
        """The totals that are no regression, but whose intervals reach under `below`."""
        totals = self._totals(below)
        wide = totals[~totals["is_regression"] & ~(totals["speedup_low"] >= below)]
        return [f"{row_name(row)}: {change_cell(row)}" for row in wide.to_dict("records")]

    def plot(self) -> Plot:
        if (drawn := plot.draw(self.record, self._rows)) is None:
            raise BankmlError("no row was timed in both builds, so there is no ratio to draw")
        return drawn

    def export(self, folder: str | os.PathLike[str]) -> Path:
        """Writes ab.md, ab.html, speedups.csv and ab.json; returns the Markdown's path."""
        return export_ab(self, Path(folder).expanduser(), to_json(self.record))

    def _totals(self, below: float) -> pd.DataFrame:
        check_limit(below)
        totals = self._rows[(self._rows["kind"] == tables.ALL) & self._rows["speedup"].notna()]
        return totals.assign(is_regression=(totals["speedup"] < below) & (totals["speedup_high"] < 1))

    @cached_property
    def _rows(self) -> pd.DataFrame:
        return tables.table(self.record)

    def __repr__(self) -> str:
        return self.verdict

    def _repr_html_(self) -> str:
        return to_html_fragment(page.document(self.record, self._rows, whole=False))


ab = returning(AbRun, measure.ab)


def export_ab(run: AbRun, folder: Path, record_json: bytes) -> Path:
    FILES.check(folder)
    outputs.write({FILES.outputs(folder)[RECORD_FILE]: record_json})  # first: the rest can be made from it
    document = page.document(run.record, run.table)
    return FILES.write(folder, document, {_TABLE_FILE: to_csv(run.table)}).with_suffix(".md")
