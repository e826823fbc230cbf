"""The plots that only the lab draws."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from bankml.bench.records import GGML, RunRecord
from bankml.report import depth, ladder
from bankml.report.canvas import (
    FLOOR_COLOUR,
    GGML_COLOUR,
    INK,
    MUTED,
    OUR_COLOURS,
    Plot,
    canvas,
    colours_of,
    figures_beside,
    label,
    name_rows,
    noted_canvas,
)
from bankml.report.wording import counted


def race_plot(record: RunRecord, entered: Collection[str]) -> Plot:
    rows = ladder.table(record).sort_values("ms")
    title = f"{record.model.main_format} kernels, one token on {counted(rows['threads'].iloc[0], 'thread')}"
    plot, axes = canvas(record, title, 1.7 + 0.3 * len(rows))
    colours = dict.fromkeys(entered, OUR_COLOURS[0]) | {GGML: GGML_COLOUR}
    rows["colour"] = [colours.get(name, MUTED) for name in rows["contender"]]
    rows["name"] = [label(name, 44) for name in rows["contender"]]
    ladder.draw_rungs(plot, axes, record, rows)
    return plot


def op_race_plot(rows: pd.DataFrame, entered: Collection[str], title: str, note: str) -> Plot:
    rows = rows.assign(us=rows["ms"] * 1e3).sort_values("us")
    plot, axes = noted_canvas(title, label(note, 100), 1.5 + 0.3 * len(rows))
    colours, places = dict.fromkeys(entered, OUR_COLOURS[0]) | {GGML: GGML_COLOUR}, np.arange(len(rows))
    axes.barh(places, 1e6 / rows["us"], 0.7, color=[colours.get(name, MUTED) for name in rows["contender"]])
    unit = "calls a second (longer is better)"
    if pd.notna(floor := (1e6 / rows["us"] / rows["share_of_floor"]).max()):
        axes.axvline(floor, color=FLOOR_COLOUR, linestyle="--")
        unit += "; the dashed line is the memory floor"
    figures_beside(axes, rows, "us", " µs", GGML)
    name_rows(axes, places, [label(name, 44) for name in rows["contender"]], unit)
    return plot


def decode_plot(record: RunRecord) -> Plot | None:
    """Every contender at the greatest depth."""
    rows = depth.table(record)
    if rows.empty:
        return None
    rows = rows[rows["depth"] == rows["depth"].max()]
    first, colours, places = rows.iloc[0], colours_of(record), np.arange(len(rows))
    title = f"Decoding at a depth of {first['depth']:,}, on {counted(first['threads'], 'thread')}"
    plot, axes = canvas(record, title, 1.2 + 0.3 * len(rows))
    axes.barh(places, rows["tokens_per_s"], 0.7, color=[colours[name] for name in rows["contender"]])
    axes.hlines(places, rows["tokens_per_s_low"], rows["tokens_per_s_high"], color=INK)
    axes.vlines(rows["floor_tokens_per_s"], places - 0.5, places + 0.5, color=FLOOR_COLOUR, linestyle="--")
    figures_beside(axes, rows, "tokens_per_s", "", rows["contender"].iloc[-1])
    unit = "tokens a second, with 95% intervals; the dashed line is the memory floor"
    name_rows(axes, places, [label(name) for name in rows["contender"]], unit)
    return plot
