"""Comparisons and stored runs as blocks of a report, as a plot, and as a terminal's text."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bankml.bench.records import OURS
from bankml.history.documents import Document
from bankml.history.series import Case
from bankml.report import document
from bankml.report.document import Block, Notice, Paragraph, Table, printable
from bankml.report.frames import table_of

if TYPE_CHECKING:
    from bankml.report.canvas import Plot

JSON_VERSION = 1
_COMPARISON_TITLE = "B's speed over A's"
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


def comparison_page(blocks: Sequence[Block]) -> document.Document:
    return document.Document(_COMPARISON_TITLE, blocks)


def about(a: Sequence[Document], b: Sequence[Document], relative: bool) -> tuple[str, ...]:
    def described(letter: str, side: Sequence[Document]) -> str:
        models = " or ".join(dict.fromkeys(document.summary.model for document in side))
        invalid = ", INVALID" * any(document.summary.valid is False for document in side)
        return f"{letter}: {models}{invalid} ({', '.join(document.short_id for document in side)})"

    scaled = ["Each time is divided by its baseline's in the same round."] * relative
    return described("A", a), described("B", b), *scaled


def interval(ratio: float, low: float, high: float) -> str:
    return f"{ratio:.3f} ({low:.3f} to {high:.3f})" if low > 0 else f"{ratio:.3f} (no interval)"


def row_name(row: Mapping[Any, Any]) -> str:
    return printable(f"{row['contender']} in {Case(*(row[name] for name in Case._fields))}")


def row_sentence(row: Mapping[Any, Any]) -> str:
    return f"{row_name(row)}: {interval(row['ratio'], row['low'], row['high'])}"


def comparison_blocks(table: pd.DataFrame, about: Sequence[str], warnings: Sequence[str]) -> list[Block]:
    shown = table.assign(interval=list(map(interval, table["ratio"], table["low"], table["high"])))
    columns = CASE_COLUMNS | {
        "contender": ("Contender", "text"),
        "ms_a": ("A, ms", "figures"),
        "ms_b": ("B, ms", "figures"),
        "interval": ("Ratio (95%)", "aligned"),
        "verdict": ("B is", "text"),
        "changed": ("Kernels changed", "text"),
    }
    methods = " ".join(_METHODS[name] for name in table["interval_over"].unique())
    rated: list[Block] = [
        table_of(shown, columns),
        Paragraph(f"Times are for one token, and a ratio is B's speed over A's. {methods}"),
    ]
    return [
        *map(Paragraph, about),
        *(Notice("Warning.", warning) for warning in warnings),
        *([Paragraph("Nothing has a speed on both sides.")] if table.empty else rated),
    ]


def comparison_json(
    table: pd.DataFrame, about: Sequence[str], warnings: Sequence[str], regressions: Sequence[str] | None
) -> str:
    """`low` and `high` are null where there is no interval, and `regressions` if none were looked for."""
    bounded = table["low"] > 0
    rows = table.assign(low=table["low"].where(bounded), high=table["high"].where(bounded))
    content = {"version": JSON_VERSION, "about": about, "warnings": warnings, "regressions": regressions}
    return json.dumps(content | {"rows": json.loads(rows.to_json(orient="records"))}, indent=2)


def ratio_plot(table: pd.DataFrame, about: Sequence[str], warnings: Sequence[str]) -> "Plot":
    from bankml.report.canvas import Plot, label, name_rows, style

    # A plot is pasted without its table, so it carries the start of each warning.
    rows, about = table.to_dict("records"), [*about, *warnings]
    plot = Plot((9.6, 1.4 + 0.16 * len(about) + 0.28 * len(rows)), layout="constrained", facecolor="white")
    plot.suptitle(f"{_COMPARISON_TITLE}, with 95% intervals", x=0.01, ha="left", fontweight="bold")
    axes = style(plot.add_subplot())
    axes.set_title(
        "\n".join(label(line, 80) for line in about), loc="left", fontsize=9, color=_UNDECIDED_COLOUR
    )
    for place, row in enumerate(rows):
        colour = _COLOURS.get(row["verdict"], _UNDECIDED_COLOUR)
        if np.isfinite(row["high"]):
            axes.plot([row["low"], row["high"]], [place, place], color=colour, linewidth=2.5)
        axes.plot(row["ratio"], place, "o", color=colour, mfc=colour if row["role"] == OURS else "white")
    axes.axvline(1, color=_UNDECIDED_COLOUR, linewidth=1, zorder=1)
    names = [label(row_name(row), 72) for row in rows]
    name_rows(axes, range(len(rows)), names, "right of 1, B is faster; hollow marks are baselines")
    return plot


def to_text(blocks: Sequence[Block]) -> str:
    return "\n".join(line for block in blocks for line in _lines(block)).strip("\n")


def _lines(block: Block) -> Iterator[str]:
    match block:
        case Paragraph(text):
            yield printable(text)
        case Notice():
            yield printable(str(block))
        case Table(headers, rows, numeric):
            cells = [[printable(text) for text in row] for row in (headers, *rows)]
            widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
            yield ""
            for row in cells:
                padded = zip(row, widths, numeric, strict=True)
                yield "  ".join(t.rjust(w) if right else t.ljust(w) for t, w, right in padded).rstrip()
            yield ""
