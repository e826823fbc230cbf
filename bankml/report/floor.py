"""What memory delivers."""

from itertools import cycle

import numpy as np
import pandas as pd

from bankml.bench.records import DECODE, FLOOR, Race, RunRecord
from bankml.report.canvas import OUR_COLOURS, Plot, canvas, label, legend, name_rows
from bankml.report.frames import figures
from bankml.report.tables import token_bytes
from bankml.report.wording import counted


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


def draw(record: RunRecord, rows: pd.DataFrame) -> Plot:
    counts, patterns = rows["threads"].unique(), list(rows["pattern"].unique())
    height = 0.6 + len(patterns) * (0.1 + 0.12 * len(counts))
    plot, axes = canvas(record, "What memory delivers, by read pattern", height)
    thickness, handles = 0.8 / len(counts), []
    for number, (threads, colour) in enumerate(zip(counts, cycle(OUR_COLOURS))):
        own = rows[rows["threads"] == threads]
        places = own["pattern"].map(patterns.index) + (number + 0.5) * thickness - 0.4
        handles.append(axes.barh(places, own["gb_per_s"], 0.92 * thickness, color=colour))
        best = [figures(rate) if rate == own["gb_per_s"].max() else "" for rate in own["gb_per_s"]]
        axes.bar_label(handles[-1], best, padding=3)
    name_rows(axes, range(len(patterns)), [label(pattern, 26) for pattern in patterns], "GB/s")
    axes.set_xlim(0, 1.18 * rows["gb_per_s"].max())
    legend(plot, handles, [counted(count, "thread") for count in counts])
    return plot
