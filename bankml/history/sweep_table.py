"""A sweep's results. Both sides of every ratio come from one run, and so from one host."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bankml.bench.records import FLOOR, OURS, RunRecord
from bankml.bench.statistics import Ratio, paired_ratio, ratio_of_samples
from bankml.history.cell import Cell
from bankml.history.documents import Document
from bankml.history.series import Series, series_of, wrong_in
from bankml.history.views import CASE_COLUMNS, interval
from bankml.report.document import Block, Notice, Paragraph
from bankml.report.frames import ENDS, Headers, Row, table_of
from bankml.report.ratios import ratio_columns

_RATIOS = {"over_llama_cpp": "Over llama.cpp", "over_first": "Over the first", "over_depth_0": "Over depth 0"}


def sweep_table(runs: Iterable[tuple[Cell, Document]]) -> tuple[pd.DataFrame, list[str]]:
    """A row for each contender of each cell, and the reasons for any rows that are missing or not alike."""
    rows, gaps, files = list[dict[str, Any]](), list[str](), dict[str, str]()
    for cell, document in runs:
        record = document.content
        assert isinstance(record, RunRecord)  # a sweep stores no other kind
        rows += _rows(cell, document)
        gaps += [
            f"{label} has no speed in run {document.short_id}: {reason}."
            for label, reason in wrong_in([document]).items()
        ]
        gaps += [f"Run {document.short_id} left out {gap.subject}: {gap.reason}." for gap in record.skipped]
        if files.setdefault(cell.model, record.model.sha256) != record.model.sha256:
            gaps.append(f"{cell.model} was not the same file in every cell.")
    return pd.DataFrame(rows), list(dict.fromkeys(gaps))


def _rows(cell: Cell, document: Document) -> Iterator[dict[str, Any]]:
    every, summary = [series for series in series_of(document) if series.role != FLOOR], document.summary
    for series in (series for series in every if cell.depth in (None, series.case.depth)):
        row = {
            "host": summary.host,
            "model": summary.model,
            **series.case._asdict(),
            "contender": series.contender,
            "kernels": series.kernel_names,
            "tokens_per_s": 1 / np.median(series.seconds),
        }
        for name, ratio in zip(_RATIOS, _ratios(series, every, cell), strict=True):
            row |= ratio_columns(name, ratio)
        yield row | {"valid": summary.valid, "run": document.short_id}


def _ratios(series: Series, every: Sequence[Series], cell: Cell) -> Iterator[Ratio | None]:
    yield None if series.baseline is None else paired_ratio(series.baseline, series.seconds)
    # If the first kernels are wrong, the second do not take their place.
    first = next((s for s in every if (s.case, s.contender) == (series.case, cell.first_contender)), series)
    yield paired_ratio(first.seconds, series.seconds) if series.role == OURS and series is not first else None
    # Depths are raced one after another, so their rounds are not paired.
    shallow = (other for other in every if other.contender == series.contender and not other.case.depth)
    yield ratio_of_samples(next(shallow).seconds, series.seconds) if cell.depth else None


def sweep_blocks(table: pd.DataFrame, gaps: Sequence[str]) -> list[Block]:
    def cell(name: str, row: Row) -> str | None:
        return None if np.isnan(row[name]) else interval(*(row[name + end] for end in ENDS))

    shown = table.assign(run=table["run"] + table["valid"].map({True: "", False: " INVALID"}))
    columns: Headers = {
        "host": ("Host", "text"),
        "model": ("Model", "text"),
        **CASE_COLUMNS,
        "contender": ("Contender", "text"),
        "tokens_per_s": ("Tokens/s", "figures"),
        **{name: (header, partial(cell, name)) for name, header in _RATIOS.items()},
        "run": ("Run", "text"),
    }
    invalid = ["Some runs are invalid; --redo-invalid measures them again."] * (not table["valid"].all())
    return [
        table_of(shown, columns),
        Paragraph("Each ratio is of speeds on one host, with a 95% interval."),
        Paragraph("`bankml runs show RUN` names the kernels that ran, and says why a run is invalid."),
        *(Notice("Warning.", warning) for warning in (*invalid, *gaps)),
    ]
