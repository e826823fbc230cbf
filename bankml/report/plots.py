"""Pictures of the matmuls and the floor, and the list of all of a run's pictures."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from bankml.bench.records import DECODE, GGML, HISTORICAL, LADDER, OURS, RunRecord
from bankml.report import budget, rates, tables, whole_plots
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
)
from bankml.report.frames import figures
from bankml.report.roofline import roofline
from bankml.report.wording import counted, times

_MAX_KINDS = 14


def matmuls(record: RunRecord) -> Plot | None:
    rows = tables.ab(record)
    if rows.empty:
        return None
    rows, floors = rows[rows["section"] == DECODE], tables.floor(record).set_index("threads")["token_ms"]
    height = 1.1 + 0.3 * (len(rows) + 1.6 * len(floors))
    plot, axes = canvas(record, "Time for one token's matmuls", height)
    colours, names, places, place = colours_of(record), [], [], 0.0
    for threads, floor_ms in floors.items():
        group = rows[rows["threads"] == threads]
        bars = [(row["contender"], row["ms"], colours[row["contender"]]) for row in _records(group)]
        for name, ms, colour in [*bars, ("memory floor", floor_ms, FLOOR_COLOUR)]:
            hollow: dict[str, Any] = {"fill": False, "hatch": "////"} if colour == FLOOR_COLOUR else {}
            bar = axes.barh(place, ms, 0.78, color=colour, edgecolor=colour, **hollow)
            axes.bar_label(bar, [f"{figures(ms)} ms"], padding=4)
            names.append(f"{label(name)}, {counted(int(str(threads)), 'thread')}")
            places.append(place)
            place += 1
        place += 0.6
    name_rows(axes, places, names, "milliseconds (shorter is better)")
    return plot


def speedup(record: RunRecord) -> Plot | None:
    rows = tables.ab(record)
    if rows.empty or rows["speedup"].isna().all():
        return None
    results = _records(rows.dropna(subset="speedup"))
    plot, axes = canvas(record, "Matmuls against ggml, with 95% intervals", 1.3 + 0.3 * len(results))
    colours = colours_of(record)
    for place, row in enumerate(results):
        colour = colours[row["contender"]]
        low, high = np.nan_to_num([row["speedup_low"], row["speedup_high"]], nan=row["speedup"])
        axes.plot([low, high], [place, place], color=colour, linewidth=2.5, solid_capstyle="butt")
        axes.plot(row["speedup"], place, "o", color=colour, markersize=7)
        text = times(row["speedup"]) + (
            "" if row["verdict"] in ("faster", "slower") else f", {row['verdict']}"
        )
        axes.annotate(text, (high, place), (9, 0), textcoords="offset points", va="center")
    axes.axvline(1, color=GGML_COLOUR, linewidth=2, zorder=1)
    names = [
        f"{row['section']}, {counted(row['threads'], 'thread')}, {label(row['contender'])}" for row in results
    ]
    name_rows(axes, range(len(results)), names, "times ggml's speed (the line at 1 is ggml)")
    axes.set_xlim(0, 1.22 * max(1, rows[["speedup", "speedup_high"]].max().max()))
    return plot


def kinds(record: RunRecord) -> Plot | None:
    rows, threads = _at_most_threads(budget.by_kind(record))
    if rows.empty:
        return None
    largest = rows.groupby("kind", sort=False)["ms"].max().nlargest(_MAX_KINDS).index
    rows = rows[rows["kind"].isin(largest) & (rows["bytes"] > 0)]
    names, sides = rows["kind"].unique(), rows["contender"].unique()
    height = 1.5 + len(names) * (0.12 + 0.14 * len(sides))
    plot, axes = canvas(record, f"Where the matmuls' time goes, on {counted(threads, 'thread')}", height)
    places, thickness, colours = np.arange(len(names)), 0.8 / len(sides), colours_of(record)
    handles: list[Any] = []
    for number, side in enumerate(sides):
        offset, ms = (number + 0.5) * thickness - 0.4, rows.loc[rows["contender"] == side, "ms"]
        handles.append(axes.barh(places + offset, ms, 0.92 * thickness, color=colours[side]))
    floor_ms = rows.loc[rows["contender"] == sides[0], "floor_ms"]
    handles.append(axes.vlines(floor_ms, places - 0.45, places + 0.45, color=FLOOR_COLOUR, linewidth=2))
    name_rows(axes, places, [label(name) for name in names], "milliseconds in one token")
    legend(plot, handles, [*map(label, sides), "memory floor"])
    return plot


def layers(record: RunRecord) -> Plot | None:
    rows, threads = _at_most_threads(budget.by_layer(record))
    if rows.empty or (rows := rows[rows["layer"].str.isdigit()])["layer"].nunique() < 2:
        return None
    plot, axes = canvas(record, f"Time in each layer, on {counted(threads, 'thread')}", 3.3)
    handles, sides, colours = [], rows["contender"].unique(), colours_of(record)
    for side in sides:
        own = rows[rows["contender"] == side]
        handles += axes.plot(own["layer"].astype(int), own["ms"], ".-", color=colours[side])
    handles += axes.plot(own["layer"].astype(int), own["floor_ms"], "--", color=FLOOR_COLOUR)
    axes.set(xlabel="layer", ylabel="milliseconds", ylim=(0, 1.1 * rows[["ms", "floor_ms"]].max().max()))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend(plot, handles, [*map(label, sides), "memory floor"])
    return plot


def floor(record: RunRecord) -> Plot | None:
    rows = tables.read_patterns(record)
    if rows.empty:
        return None
    counts, patterns = rows["threads"].unique(), rows["pattern"].unique()
    plot, axes = canvas(record, "What memory delivers, by read pattern", 3.8)
    width, best = 0.84 / len(patterns), rows.groupby("threads")["gb_per_s"].transform("max")
    for row, is_best in zip(_records(rows), rows["gb_per_s"] == best, strict=True):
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


def ladder(record: RunRecord) -> Plot | None:
    rows = tables.ladder(record)
    if rows.empty:
        return None
    race = record.section(LADDER)[0]
    format = label(record.model.matmuls[race.matmuls[0]].format)
    plot, axes = canvas(record, f"The {format} ladder, on one thread", 1.7 + 0.34 * len(rows))
    colours = {OURS: OUR_COLOURS[0], GGML: GGML_COLOUR, HISTORICAL: MUTED}
    places = np.arange(len(rows))
    axes.barh(places, rows["gb_per_s"], 0.7, color=[colours[role] for role in rows["role"]])
    handles: list[Any] = axes.plot(rows["in_cache_gb_per_s"], places, "D", color=INK, fillstyle="none")
    texts = [
        f"{figures(rate)} GB/s" + ("" if pd.isna(ratio) else f", {times(ratio)} ggml")
        for rate, ratio in zip(rows["gb_per_s"], rows["speedup"], strict=True)
    ]
    margin = axes.secondary_yaxis("right")
    margin.set_ticks(places, texts)
    margin.tick_params(length=0)
    margin.spines["right"].set_visible(False)
    floors = floor_lines(axes, record)
    name_rows(axes, places, [label(name) for name in rows["contender"]], "GB/s of weights (longer is better)")
    legend(plot, [*handles, *floors.values()], ["the same kernel in cache", *floors])
    return plot


def floor_lines(axes: Axes, record: RunRecord) -> dict[str, Any]:
    """On a ladder's axis of GB/s, by their names in the legend."""
    race = record.section(LADDER)[0]
    best = rates.best_floor(record, race)
    assert best is not None  # a ladder's race always has one
    seconds = rates.median_seconds(record, race, best)
    lines = {"memory floor": axes.axvline(race.nbytes / seconds / 1e9, color=FLOOR_COLOUR, linestyle="--")}
    if record.gpu and not record.gpu.software:
        lines["the GPU's"] = axes.axvline(rates.gpu_rate(record.gpu) / 1e9, color=FLOOR_COLOUR, linestyle=":")
    return lines


# Each drawing, and its caption in a report. A drawing is None if the run has nothing to show in it.
PLOTS: dict[str, tuple[Callable[[RunRecord], Plot | None], str]] = {
    "end_to_end": (
        whole_plots.end_to_end,
        "The whole model, with each contender's ratio to llama.cpp in the same rounds. Longer is better.",
    ),
    "token": (whole_plots.token, "Each part's median time and its share of the token."),
    "depth": (
        whole_plots.depth,
        "Bands are 95% intervals. The floor falls because the KV cache is read too.",
    ),
    "matmuls": (
        matmuls,
        "Median time for every matmul of one token. The floor is the time just to read the weights.",
    ),
    "speedup": (speedup, "The median ratio of paired rounds. An interval that spans 1 means no difference."),
    "kinds": (kinds, "Time by kind of tensor, with activation preparation included."),
    "layers": (layers, "The sum of each layer's median matmul times."),
    "ladder": (
        ladder,
        "Every kernel for the format. A wide gap to its in-cache mark means it waits on memory.",
    ),
    "floor": (floor, "Plain reads of a buffer far larger than the cache. The best one is the floor."),
    "roofline": (
        roofline,
        "A point near the sloping line waits on memory, and one far below it on arithmetic.",
    ),
}


def _at_most_threads(rows: pd.DataFrame) -> tuple[pd.DataFrame, int]:
    if rows.empty:
        return rows, 0
    return rows[rows["threads"] == rows["threads"].max()], int(rows["threads"].max())


def _records(rows: pd.DataFrame) -> list[dict[Any, Any]]:
    return rows.to_dict("records")
