"""`bankml.compare`: how fast one run, or one group of runs, is against another."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd

from bankml.bench.options import check_limit
from bankml.bench.records import FLOOR, GGML, LADDER, OURS
from bankml.bench.statistics import ratio_of_runs, ratio_of_samples
from bankml.errors import BankmlError
from bankml.history import views
from bankml.history.archive import find_documents
from bankml.history.differences import differences
from bankml.history.documents import Document
from bankml.history.series import Case, Series, series_of, wrong_in
from bankml.history.views import listed
from bankml.report.document import Document as Page
from bankml.report.document import printable, to_html_fragment
from bankml.report.plain import to_text
from bankml.report.wording import NOT_JUDGED
from bankml.store.location import Location

if TYPE_CHECKING:
    from bankml.report.canvas import Plot
    from bankml.report.run import Run

Reference: TypeAlias = "Run | str | os.PathLike[str]"
SeriesByCase = dict[Case, dict[str, list[Series]]]  # then by contender: one from each run

DRIFT = 1.03  # a control that moves less than this is not worth a warning
TOO_FEW = "too few samples"
_COLUMNS = (
    *Case._fields,
    *("contender", "role", "kernels_a", "kernels_b", "changed", "ms_a", "ms_b"),
    *("ratio", "low", "high", "verdict", "interval_over"),
)


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """`table` has a row for each thing that both sides timed. A ratio over 1 means that B is faster."""

    table: pd.DataFrame
    warnings: tuple[str, ...]
    _about: tuple[str, ...]
    _wrong_in_b: tuple[str, ...]
    _invalid: bool  # some run is

    def regressions(self, below: float) -> list[str]:
        """Why B fails a regression check; empty if it passes.

        A row fails if its ratio is under `below` and its verdict is "slower". So does a contender that is
        known to be wrong, which has no row.
        """
        rows = self._gated(below)
        slower = rows[(rows["ratio"] < below) & (rows["verdict"] == "slower")]
        wrong = self._wrong_in_b
        if rows.empty and not wrong:
            raise BankmlError("none of bankml's rows has a speed on both sides, so there is nothing to check")
        if not wrong and (rows["verdict"] == TOO_FEW).all():
            raise BankmlError("there are too few samples to check; each side needs five, or repeated runs")
        return [*wrong, *map(views.row_sentence, slower.to_dict("records"))]

    def plot(self) -> "Plot":
        if self.table.empty:
            raise BankmlError(f"nothing has a speed on both sides. {self.warnings[0]}")
        return views.ratio_plot(self._judged, self._about, self.warnings)

    def __repr__(self) -> str:
        return to_text(self._page().blocks)

    def _repr_html_(self) -> str:
        return to_html_fragment(self._page())

    @property
    def _in_doubt(self) -> bool:
        """A wrong contender fails for certain, though it makes its run invalid."""
        return self._invalid and not self._wrong_in_b

    @property
    def _judged(self) -> pd.DataFrame:
        """The table as it is shown."""
        return self.table.assign(verdict=NOT_JUDGED) if self._invalid else self.table

    def _page(self, below: float | None = None) -> Page:
        opening = [views.outcome_of(self.table, self._invalid, self._wrong_in_b, bool(_drift(self.table)))]
        if below is not None:
            failures, undecided = self.regressions(below), self._undecided(below)
            opening.append(views.check_result(below, failures, undecided, self._in_doubt))
        body = views.comparison_blocks(self._judged, self._about, self.warnings)
        return Page(views.TITLE, [*opening, *body])

    def _undecided(self, below: float) -> list[str]:
        """Rows that pass, though their interval allows a ratio under `below`."""
        rows = self._gated(below)
        return [views.row_sentence(row) for row in rows[rows["low"] < below].to_dict("records")]

    def _gated(self, below: float) -> pd.DataFrame:
        check_limit(below)
        return self.table[(self.table["role"] == OURS) & (self.table["section"] != LADDER)]


def compare(
    a: "Reference | Sequence[Reference]",
    b: "Reference | Sequence[Reference]",
    *,
    relative: bool = False,
    store: Location = None,
) -> Comparison:
    """B's speed over A's. Each is a Run, a path, an id in `store`, or a list of repeated runs.

    One run a side gives intervals that cover only the noise within a run. With repeats, they cover the drift
    between runs too. `relative` first divides each time by ggml's or llama.cpp's in the same round.
    """
    runs_a, runs_b = _documents(a, store), _documents(b, store)
    side_a, side_b = _side(runs_a, relative), _side(runs_b, relative)
    wrong_a, wrong_b = _wrong(runs_a, "A"), _wrong(runs_b, "B")
    pairs = [pair for case in side_a if case in side_b for pair in _pairs(side_a[case], side_b[case])]
    if not pairs and not wrong_a and not wrong_b:
        raise BankmlError(f"the runs timed nothing alike. A has {listed(side_a)}. B has {listed(side_b)}")
    table = pd.DataFrame([_row(before, after, relative) for before, after in pairs], columns=_COLUMNS)
    warnings = [f"{text}. It has no speed there." for text in (*wrong_a, *wrong_b)]
    warnings += [*differences(runs_a, runs_b), *_cautions(table, side_a, side_b, pairs)]
    about = views.about(runs_a, runs_b, relative)
    invalid = any(document.summary.valid is False for document in (*runs_a, *runs_b))
    return Comparison(table, tuple(map(printable, warnings)), about, tuple(wrong_b), invalid)


def _documents(side: "Reference | Sequence[Reference]", store: Location) -> list[Document]:
    documents: dict[str, Document] = {}
    for reference in side if isinstance(side, Sequence) and not isinstance(side, str) else [side]:
        every = find_documents(reference, store)
        found = [document for document in every if isinstance(document, Document)]
        if len(found) < len(every):
            raise BankmlError(
                f"{every[0].short_id} is an A/B run, a comparison already; see `bankml runs show`"
            )
        if len({(document.summary.model, document.summary.cpu) for document in found}) > 1:
            raise BankmlError(f"{reference} holds runs of several models or CPUs; import it, and compare ids")
        documents |= {document.summary.id: document for document in found}
    if not documents:
        raise BankmlError("each side of a comparison needs at least one run")
    return list(documents.values())


def _side(documents: Sequence[Document], relative: bool) -> SeriesByCase:
    side: SeriesByCase = defaultdict(lambda: defaultdict(list))
    wrong = wrong_in(documents)  # what is wrong in one repeat is not rated in the others
    for document in documents:
        every = series_of(document)
        if relative and not any(series.role == GGML for series in every):
            raise BankmlError(
                f"run {document.short_id} raced no ggml, so it cannot be compared relative to it"
            )
        for series in every:
            if series.contender not in wrong and (not relative or series.baseline is not None):
                side[series.case][series.contender].append(series)
    return side


def _wrong(documents: Sequence[Document], letter: str) -> list[str]:
    return [printable(f"{label} is wrong in {letter}: {why}") for label, why in wrong_in(documents).items()]


def _pairs(a: dict[str, list[Series]], b: dict[str, list[Series]]) -> Iterator[tuple[list[Series], ...]]:
    """Contenders meet by name. If none of ours does, as after a swap, the first of each side do."""
    ours_a, ours_b = ([name for name, runs in side.items() if runs[0].role == OURS] for side in (a, b))
    if ours_a and ours_b and not {*ours_a} & {*ours_b} and a[ours_a[0]][0].case.section != LADDER:
        yield a[ours_a[0]], b[ours_b[0]]
    yield from ((a[name], b[name]) for name in a if name in b)


def _row(a: list[Series], b: list[Series], relative: bool) -> dict[str, Any]:
    times_a, times_b = (
        [run.seconds / run.baseline if relative and run.baseline is not None else run.seconds for run in side]
        for side in (a, b)
    )
    lone = len(a) == len(b) == 1
    ratio = ratio_of_samples(times_a[0], times_b[0]) if lone else ratio_of_runs(times_a, times_b)
    return {
        **a[0].case._asdict(),
        "contender": " to ".join(dict.fromkeys((a[0].contender, b[0].contender))),
        "role": a[0].role,
        "kernels_a": _kernels(a),
        "kernels_b": _kernels(b),
        # llama.cpp's name is only a description. The warnings compare its libraries' hashes.
        "changed": None
        if a[0].role == FLOOR or (a[0].role == GGML and "build" in a[0].kernels)
        else _changed(a, b),
        "ms_a": 1e3 * np.median([np.median(run.seconds) for run in a]),
        "ms_b": 1e3 * np.median([np.median(run.seconds) for run in b]),
        "ratio": ratio.median,
        "low": ratio.low,
        "high": ratio.high,
        "verdict": ratio.verdict if ratio.low > 0 else TOO_FEW,
        "interval_over": "samples" if lone else "runs",
    }


def _changed(runs_a: list[Series], runs_b: list[Series]) -> str | None:
    a, b = (
        {
            kind: " or ".join(sorted({run.kernels[kind] for run in runs if kind in run.kernels}))
            for each in runs
            for kind in each.kernels
        }
        for runs in (runs_a, runs_b)
    )
    swaps = [f"{a[kind]} to {b[kind]}" for kind in a if kind in b and a[kind] != b[kind]]
    return ", ".join(dict.fromkeys(swaps)) or None


def _kernels(runs: list[Series]) -> str:
    return " or ".join(dict.fromkeys(run.kernel_names for run in runs))


def _drift(table: pd.DataFrame) -> str | None:
    """The control that moved most, if it moved enough to matter."""
    controls = table[(table["role"] != OURS) & table["verdict"].isin(["faster", "slower"])]
    if controls.empty or (moves := np.abs(np.log(controls["ratio"]))).max() <= np.log(DRIFT):
        return None
    return views.row_sentence(controls.to_dict("records")[moves.argmax()])


def _cautions(
    table: pd.DataFrame, a: SeriesByCase, b: SeriesByCase, pairs: Sequence[tuple[list[Series], ...]]
) -> Iterator[str]:
    if worst := _drift(table):
        yield f"A baseline moved too ({worst}), so a difference here need not come from the kernels."
    for place, (letter, side) in enumerate(zip("AB", (a, b), strict=True)):
        met = {(pair[place][0].case, pair[place][0].contender) for pair in pairs}
        alone = [
            f"{name} in {case}"
            for case, contenders in side.items()
            for name, runs in contenders.items()
            if runs[0].role == OURS and (case, name) not in met
        ]
        if alone:
            yield f"Only {letter} timed {listed(alone)}."
