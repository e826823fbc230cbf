"""Pictures of the races that run the whole model."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from bankml.bench.records import END_TO_END_DECODE, END_TO_END_PREFILL, RunRecord
from bankml.report import whole_tables
from bankml.report.canvas import (
    FLOOR_COLOUR,
    INK,
    MUTED,
    Plot,
    canvas,
    colours_of,
    label,
    legend,
    name_rows,
    style,
)
from bankml.report.frames import figures
from bankml.report.wording import counted, times

_GROUP_COLOURS = {
    "matmuls": "#1f6fc5",
    "activation preparation": "#56b4e9",
    "attention": "#1a9e77",
    "convolution": "#8c564b",
    "other ops": "#8a5cc2",
    "sampler": "#d4679f",
    "Python": "#e69f00",
}


def end_to_end(record: RunRecord) -> Plot | None:
    rows = whole_tables.end_to_end(record)
    if rows.empty:
        return None
    races = [rows[rows["section"] == section] for section in (END_TO_END_DECODE, END_TO_END_PREFILL)]
    races = [own for own in races if not own.empty]
    height = 1.9 + 0.36 * max(map(len, races))
    plot, first = canvas(record, "Tokens a second, end to end", height, len(races), whole_model=True)
    for place, own in enumerate(races):
        _speed_bars(style(plot.add_subplot(1, len(races), place + 1)) if place else first, own, record)
    handles = [Line2D([], [], color=INK), Line2D([], [], color=FLOOR_COLOUR, linestyle="--")]
    legend(plot, handles, ["95% interval, from 5 rounds", "memory floor"])
    return plot


def _speed_bars(axes: Axes, rows: pd.DataFrame, record: RunRecord) -> None:
    colours, places, first = colours_of(record), np.arange(len(rows)), rows.iloc[0]
    axes.barh(places, rows["tokens_per_s"], 0.7, color=[colours[name] for name in rows["contender"]])
    axes.hlines(places, rows["tokens_per_s_low"], rows["tokens_per_s_high"], color=INK)
    floors = rows["floor_tokens_per_s"]
    axes.vlines(floors, places - 0.5, places + 0.5, color=FLOOR_COLOUR, linestyle="--", zorder=1)
    names, ends = [], rows[["tokens_per_s", "tokens_per_s_high"]].max(axis=1)
    backing = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    for place, row in enumerate(rows.to_dict("records")):
        text = figures(row["tokens_per_s"]) + (
            "" if pd.isna(row["speedup"]) else f", {times(row['speedup'])}"
        )
        where = ends.iloc[place], place
        axes.annotate(text, where, (5, 0), textcoords="offset points", va="center", bbox=backing)
        threads = f", {counted(row['threads'], 'thread')}" * (rows["threads"].nunique() > 1)
        own_depth = f", depth {row['depth']:,}" if row["depth"] != first["depth"] else ""
        names.append(label(row["contender"], 20) + threads + own_depth)
    prefill = first["section"] == END_TO_END_PREFILL
    work = f"prompt of {first['tokens']:,}" if prefill else f"decode after {first['depth']:,} tokens"
    threads = f", on {counted(first['threads'], 'thread')}" * (rows["threads"].nunique() == 1)
    name_rows(axes, places, names, work + threads)
    axes.set_xlim(0, np.nanmax([1.42 * ends.max(), 1.05 * floors.max()]))


def token(record: RunRecord) -> Plot | None:
    """The first contender on the most threads, at the shallowest depth and the deepest."""
    rows = whole_tables.token(record)
    if rows.empty:
        return None
    threads, contender = rows["threads"].max(), rows["contender"].iloc[0]
    rows = rows[(rows["threads"] == threads) & (rows["contender"] == contender)]
    depths = list(dict.fromkeys((rows["depth"].min(), rows["depth"].max())))
    title = f"Where a whole token goes: {label(contender)} kernels, {counted(threads, 'thread')}"
    plot, first = canvas(record, title, 1.7 + 0.26 * rows["part"].nunique(), len(depths), whole_model=True)
    for place, depth in enumerate(depths):
        axes = style(plot.add_subplot(1, len(depths), place + 1)) if place else first
        _part_bars(axes, rows[rows["depth"] == depth], named=not place)
        axes.set_xlim(
            min(0, rows["ms"].min()), (1.1 + 0.14 * len(depths)) * rows[["ms", "floor_ms"]].max().max()
        )
    groups = [group for group in _GROUP_COLOURS if group in set(rows["group"])]
    handles: list[Any] = [Patch(color=_GROUP_COLOURS[group]) for group in groups]
    floor = Line2D([], [], color=FLOOR_COLOUR, marker="|", markersize=12, markeredgewidth=2, linestyle="")
    legend(plot, [*handles, floor], [*groups, "memory floor"])
    return plot


def _part_bars(axes: Axes, rows: pd.DataFrame, named: bool) -> None:
    places = np.arange(len(rows))
    axes.barh(places, rows["ms"], 0.72, color=[_GROUP_COLOURS.get(group, MUTED) for group in rows["group"]])
    axes.vlines(rows["floor_ms"], places - 0.45, places + 0.45, color=FLOOR_COLOUR, linewidth=2)
    ends = rows[["ms", "floor_ms"]].max(axis=1).clip(lower=0)
    for place, (end, share) in enumerate(zip(ends, rows["share_of_token"], strict=True)):
        axes.annotate(
            f"{share:.1%}", (end, place), (5, 0), textcoords="offset points", va="center", fontsize=9
        )
    unit = f"milliseconds, of {figures(rows['ms'].sum())} at a depth of {rows['depth'].iloc[0]:,}"
    name_rows(axes, places, [label(name) * named for name in rows["part"]], unit)


def depth(record: RunRecord) -> Plot | None:
    rows = whole_tables.depth(record)
    if rows.empty:
        return None
    most, colours = rows["threads"].max(), colours_of(record)
    plot, axes = canvas(record, f"Decoding at depth, on {counted(most, 'thread')}", 3.9, whole_model=True)
    handles, names = [], []
    for _, own in rows.groupby(["threads", "contender"], sort=False):
        side, threads = own["contender"].iloc[0], own["threads"].iloc[0]
        line, where = ("o-", "") if threads == most else ("o:", f" on {threads}")
        handles += axes.plot(own["depth"], own["tokens_per_s"], line, color=colours[side], markersize=4)
        names.append(label(side) + where)
        band = own["tokens_per_s_low"], own["tokens_per_s_high"]
        axes.fill_between(own["depth"], *band, color=colours[side], alpha=0.18, linewidth=0)
    handles += axes.plot(own["depth"], own["floor_tokens_per_s"], "--", color=FLOOR_COLOUR)
    filled = " (filled with random numbers)" * bool(rows["synthetic_cache"].any())
    top = 1.1 * rows[["tokens_per_s", "floor_tokens_per_s"]].max().max()
    axes.set(xlabel=f"tokens in the KV cache{filled}", ylabel="tokens a second", ylim=(0, top))
    legend(plot, handles, [*names, "memory floor"])
    return plot
