"""A comparison as blocks of a report, as JSON and as a plot."""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bankml.bench.records import OURS, RunRecord
from bankml.history.documents import Document
from bankml.history.series import Case
from bankml.report.document import Block, Notice, Paragraph, printable
from bankml.report.frames import Headers, Row, table_of
from bankml.report.provenance import cpu_name
from bankml.report.wording import counted

if TYPE_CHECKING:
    from bankml.report.canvas import Plot

JSON_VERSION = 1
TITLE = "B's speed over A's"
CASE_COLUMNS = {
    "section": ("Section", "text"),
    "threads": ("Threads", "aligned"),
    "tokens": ("Tokens", "aligned"),
    "depth": ("Depth", "aligned"),
}
_METHODS = {
    "samples": "Intervals from one run a side cover the noise within a run, and not the drift between runs.",
    "runs": "Intervals from repeated runs count each run once, so they cover the drift between these runs.",
}
_COLOURS = {"faster": "#1a9e77", "slower": "#c0392b"}
_UNDECIDED_COLOUR = "#586373"
_SHOWN_CASES = 8
_NAMED = 5  # failures, in the check's result


def about(a: Sequence[Document], b: Sequence[Document], relative: bool) -> tuple[str, ...]:
    def described(letter: str, side: Sequence[Document]) -> str:
        models = " or ".join(dict.fromkeys(document.summary.model for document in side))
        invalid = ", INVALID" * any(document.summary.valid is False for document in side)
        ids = ", ".join(document.short_id for document in side)
        return "; ".join([f"{letter}: {models}{invalid} ({ids})", *dict.fromkeys(map(_origin, side))])

    scaled = ["Each time is divided by its baseline's in the same round."] * relative
    return described("A", a), described("B", b), *scaled


def _origin(document: Document) -> str:
    """Where, and with what, a run was measured."""
    content, day = document.content, document.summary.created[:10]
    if not isinstance(content, RunRecord):
        builds = " or ".join(dict.fromkeys(f"{t.build_number} ({t.build_commit})" for t in content.tests))
        return f"llama-bench build {builds} on {document.summary.cpu or 'an unnamed CPU'}, {day}"
    software = content.software
    code = f"bankml {software.versions.get('bankml', '?')}, kernels {software.kernel_source_sha256[:8]}"
    return f"{code} on {cpu_name(content.machine)}, {day}"


def interval(ratio: float, low: float, high: float) -> str:
    return f"{ratio:.3f} ({low:.3f} to {high:.3f})" if low > 0 else f"{ratio:.3f} (no interval)"


def row_name(row: Row) -> str:
    return printable(f"{row['contender']} in {Case(*(row[name] for name in Case._fields))}")


def row_sentence(row: Row) -> str:
    return f"{row_name(row)}: {interval(row['ratio'], row['low'], row['high'])}"


def comparison_blocks(table: pd.DataFrame, about: Sequence[str], warnings: Sequence[str]) -> list[Block]:
    """Rows that are not bankml's are controls, so they come last."""
    table = table.sort_values("role", key=lambda roles: roles != OURS, kind="stable")
    shown = table.assign(case=[str(Case(*row)) for row in table[list(Case._fields)].itertuples(index=False)])
    columns: Headers = {
        "case": ("Work", "text"),
        "contender": ("Contender", "text"),
        "interval": ("Ratio (95%)", lambda row: interval(row["ratio"], row["low"], row["high"])),
        "verdict": ("B is", "text"),
        "ms_a": ("A, ms", "figures"),
        "ms_b": ("B, ms", "figures"),
        "changed": ("Kernels changed", "text"),
    }
    slower = np.flatnonzero((table["role"] == OURS) & (table["verdict"] == "slower")).tolist()
    methods = " ".join(_METHODS[name] for name in table["interval_over"].unique())
    rated: list[Block] = [
        replace(table_of(shown, columns), failed=slower),
        Paragraph(
            f"Times are for one token through the whole model. A ratio is B's speed over A's. {methods}"
        ),
    ]
    notices = (Notice("Warning.", warning) for warning in warnings)
    return [*map(Paragraph, about), *notices, *([] if table.empty else rated)]


def outcome_of(table: pd.DataFrame, invalid: bool, wrong_in_b: Sequence[str], drifted: bool) -> Block:
    if wrong_in_b:
        return Notice("B is wrong.", f"{'; '.join(wrong_in_b)}.", severe=True)
    if table.empty:
        return Paragraph("Nothing has a speed on both sides.", lead=True)
    if invalid:
        return Notice("No conclusion.", "A run is invalid, so its figures should not be quoted.", severe=True)
    ours = table[table["role"] == OURS]
    counts = ours["verdict"].value_counts()
    moved = [f"{verdict} in {counts[verdict]}" for verdict in ("slower", "faster") if verdict in counts]
    rows = counted(len(ours), "row")
    if not moved:
        judged = counts.get("no difference", 0)
        text = (
            f"No difference was found in {judged} of {rows}." if judged else "There is too little to judge."
        )
        return Paragraph(text, lead=True)
    slower = "slower" in counts
    own = ours[ours["verdict"] == ("slower" if slower else "faster")].sort_values("ratio")
    example = f"The {'worst' if slower else 'least gain'} is {row_sentence(own.to_dict('records')[0])}."
    doubt = " But a baseline moved too: repeat the runs, or compare them relative to it." * drifted
    return Paragraph(f"B is {' and '.join(moved)} of {rows}. {example}{doubt}", lead=True)


def check_result(limit: float, failures: Sequence[str], undecided: Sequence[str], in_doubt: bool) -> Notice:
    """The outcome of `--fail-below`. It is `in_doubt` if it rests on an invalid run."""
    title = f"--fail-below {limit:g}" + ", on invalid figures" * in_doubt
    if failures:
        return Notice(f"Failed {title}.", f"{listed(failures, _NAMED)}.", severe=True)
    noisy = f"It is too noisy to rule out a ratio under that in {counted(len(undecided), 'row')}."
    return Notice(f"Passed {title}.", noisy if undecided else "No row's interval reaches under it.")


def listed(things: Collection[object], most: int = _SHOWN_CASES, separator: str = "; ") -> str:
    more = f"{separator}and {len(things) - most} more" * (len(things) > most)
    return separator.join(map(str, list(things)[:most])) + more


def comparison_json(
    table: pd.DataFrame, about: Sequence[str], warnings: Sequence[str], regressions: Sequence[str] | None
) -> str:
    """`low` and `high` are null where there is no interval, and `regressions` if none were looked for."""
    bounded = table["low"] > 0
    rows = table.assign(low=table["low"].where(bounded), high=table["high"].where(bounded))
    content = {"version": JSON_VERSION, "about": about, "warnings": warnings, "regressions": regressions}
    return json.dumps(content | {"rows": json.loads(rows.to_json(orient="records"))}, indent=2)


def ratio_plot(table: pd.DataFrame, about: Sequence[str], warnings: Sequence[str]) -> "Plot":
    from bankml.report.bars import name_line, unnamed_rows
    from bankml.report.canvas import label, noted_canvas

    # A plot is pasted without its table, so it carries the start of each warning.
    rows, notes = table.to_dict("records"), "\n".join(label(line, 64) for line in (*about, *warnings))
    plot, axes = noted_canvas(f"{TITLE}, with 95% intervals", notes, 0.5 + 0.34 * len(rows))
    for place, row in enumerate(rows):
        colour = _COLOURS.get(row["verdict"], _UNDECIDED_COLOUR)
        if np.isfinite(row["high"]):
            axes.plot([row["low"], row["high"]], [place, place], color=colour, linewidth=2.5)
        axes.plot(row["ratio"], place, "o", color=colour, mfc=colour if row["role"] == OURS else "white")
        axes.plot(1, place, "|", color="black", markersize=11, zorder=1)
        name_line(axes, place, row_name(row), "")
    unnamed_rows(axes, len(rows))
    axes.set_xlabel("right of 1, B is faster; hollow marks are baselines")
    return plot
