"""The plots that only the lab draws."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bankml.bench.records import GGML, RunRecord
from bankml.report import tables, whole_tables
from bankml.report.canvas import (
    FLOOR_COLOUR,
    GGML_COLOUR,
    INK,
    MUTED,
    OUR_COLOURS,
    Plot,
    canvas,
    colours_of,
    label,
    legend,
    name_rows,
    style,
)
from bankml.report.frames import figures
from bankml.report.plots import floor_lines
from bankml.report.wording import counted, times


def race_plot(record: RunRecord, entered: Collection[str]) -> Plot:
    rows = tables.ladder(record).sort_values("ms")
    title = f"{record.model.main_format} kernels, one token on {counted(rows['threads'].iloc[0], 'thread')}"
    plot, axes = canvas(record, title, 1.7 + 0.3 * len(rows))
    colours = dict.fromkeys(entered, OUR_COLOURS[0]) | {GGML: GGML_COLOUR}
    places = np.arange(len(rows))
    axes.barh(places, rows["gb_per_s"], 0.7, color=[colours.get(name, MUTED) for name in rows["contender"]])
    handles: list[Any] = axes.plot(rows["in_cache_gb_per_s"], places, "D", color=INK, fillstyle="none")
    floors = floor_lines(axes, record)
    _figures_beside(axes, rows, "gb_per_s", " GB/s", GGML)
    name_rows(
        axes, places, [label(name, 44) for name in rows["contender"]], "GB/s of weights (longer is better)"
    )
    legend(plot, [*handles, *floors.values()], ["the same kernel in cache", *floors])
    return plot


def op_race_plot(rows: pd.DataFrame, entered: Collection[str], title: str, note: str) -> Plot:
    rows = rows.assign(us=rows["ms"] * 1e3).sort_values("us")
    plot, axes = canvas_noting(title, label(note, 100), 1.5 + 0.3 * len(rows))
    colours, places = dict.fromkeys(entered, OUR_COLOURS[0]) | {GGML: GGML_COLOUR}, np.arange(len(rows))
    axes.barh(places, 1e6 / rows["us"], 0.7, color=[colours.get(name, MUTED) for name in rows["contender"]])
    unit = "calls a second (longer is better)"
    if pd.notna(floor := (1e6 / rows["us"] / rows["share_of_floor"]).max()):
        axes.axvline(floor, color=FLOOR_COLOUR, linestyle="--")
        unit += "; the dashed line is the memory floor"
    _figures_beside(axes, rows, "us", " µs", GGML)
    name_rows(axes, places, [label(name, 44) for name in rows["contender"]], unit)
    return plot


def canvas_noting(title: str, note: str, height_inches: float) -> tuple[Plot, Axes]:
    plot = Plot((9.6, height_inches), layout="constrained", facecolor="white")
    return plot, style(plot.add_subplot())


def decode_plot(record: RunRecord) -> Plot | None:
    """Every contender at the greatest depth."""
    rows = whole_tables.depth(record)
    if rows.empty:
        return None
    rows = rows[rows["depth"] == rows["depth"].max()]
    first, colours, places = rows.iloc[0], colours_of(record), np.arange(len(rows))
    title = f"Decoding at a depth of {first['depth']:,}, on {counted(first['threads'], 'thread')}"
    plot, axes = canvas(record, title, 1.2 + 0.3 * len(rows))
    axes.barh(places, rows["tokens_per_s"], 0.7, color=[colours[name] for name in rows["contender"]])
    axes.hlines(places, rows["tokens_per_s_low"], rows["tokens_per_s_high"], color=INK)
    axes.vlines(rows["floor_tokens_per_s"], places - 0.5, places + 0.5, color=FLOOR_COLOUR, linestyle="--")
    _figures_beside(axes, rows, "tokens_per_s", "", rows["contender"].iloc[-1])
    unit = "tokens a second, with 95% intervals; the dashed line is the memory floor"
    name_rows(axes, places, [label(name) for name in rows["contender"]], unit)
    return plot


def _figures_beside(axes: Axes, rows: pd.DataFrame, column: str, unit: str, baseline: str) -> None:
    texts = [
        f"{figures(value)}{unit}" + ("" if pd.isna(ratio) else f", {times(ratio)} {baseline}")
        for value, ratio in zip(rows[column], rows["speedup"], strict=True)
    ]
    margin = axes.secondary_yaxis("right")
    margin.set_ticks(range(len(rows)), texts)
    margin.tick_params(length=0)
    margin.spines["right"].set_visible(False)
