"""The section on what memory delivers."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from bankml.bench.records import DECODE, FLOOR, Race, RunRecord
from bankml.report.canvas import FLOOR_COLOUR, INK, Plot, canvas, label
from bankml.report.document import Block, Heading, Paragraph
from bankml.report.frames import figures, table_of
from bankml.report.tables import THREADS_COLUMN, token_bytes
from bankml.report.wording import counted, size


def table(record: RunRecord) -> pd.DataFrame:
    """The best read found at each thread count, and the shortest token that it allows."""
    patterns = read_patterns(record)
    if patterns.empty:
        return patterns
    best = patterns.loc[patterns.groupby("threads")["gb_per_s"].idxmax()]
    token_ms = token_bytes(record) / best["gb_per_s"] / 1e6
    return best.assign(token_ms=token_ms, tokens_per_s=1e3 / token_ms).reset_index(drop=True)


def read_patterns(record: RunRecord) -> pd.DataFrame:
    """From the race of all matmuls, or else from the first other race on those threads with a floor."""
    races: dict[int, Race] = {}
    for race in (*record.section(DECODE), *record.races):
        if race.with_role(FLOOR):
            races.setdefault(race.threads, race)
    return pd.DataFrame(
        {
            "threads": race.threads,
            "pattern": entry.label,
            "bytes_read": entry.bytes_read,
            "gb_per_s": entry.bytes_read / np.median(entry.pass_ns),
        }
        for _, race in sorted(races.items())
        for entry in race.with_role(FLOOR)
    )


def blocks(record: RunRecord, rows: pd.DataFrame) -> Iterator[Block]:
    yield Heading("Memory floor")
    yield Paragraph(f"The fastest of several ways to read {size(rows['bytes_read'].iloc[0])}.")
    columns = {
        "pattern": ("Best pattern", "text"),
        "gb_per_s": ("GB/s", "figures"),
        "token_ms": ("Shortest token, ms", "figures"),
        "tokens_per_s": ("Most tokens a second", "figures"),
    }
    yield table_of(rows, THREADS_COLUMN | columns)


def draw(record: RunRecord, rows: pd.DataFrame) -> Plot:
    counts, patterns = rows["threads"].unique(), rows["pattern"].unique()
    plot, axes = canvas(record, "What memory delivers, by read pattern", 3.8)
    width, best = 0.84 / len(patterns), rows.groupby("threads")["gb_per_s"].transform("max")
    for row, is_best in zip(rows.to_dict("records"), rows["gb_per_s"] == best, strict=True):
        offset = (list(patterns).index(row["pattern"]) + 0.5) * width - 0.42
        place = list(counts).index(row["threads"]) + offset
        bar = axes.bar(place, row["gb_per_s"], 0.9 * width, color=FLOOR_COLOUR if is_best else "#c9ced6")
        if is_best or len(rows) <= 24:
            axes.bar_label(bar, [figures(row["gb_per_s"])], padding=2, fontsize=9)
        style: dict[str, Any] = {
            "fontsize": 8 if len(rows) <= 36 else 6,
            "color": "white" if is_best else INK,
        }
        axes.annotate(
            label(row["pattern"]),
            (place, 0),
            (0, 4),
            textcoords="offset points",
            rotation=90,
            ha="center",
            va="bottom",
            **style,
        )
    axes.set_xticks(range(len(counts)), [counted(count, "thread") for count in counts])
    axes.set(ylabel="GB/s", ylim=(0, 1.12 * rows["gb_per_s"].max()))
    axes.grid(False, axis="x")
    return plot
