"""A run's pictures. They are drawn without pyplot, so they need no display and touch no global state."""

import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bankml.bench.records import DECODE, GGML, HISTORICAL, LADDER, OURS, RunRecord
from bankml.report import budget, rates, tables
from bankml.report.document import printable
from bankml.report.frames import figures
from bankml.report.verdict import counted, subject, times

_OUR_COLOURS = ("#1f6fc5", "#1a9e77", "#8a5cc2", "#d4679f", "#56b4e9")
_GGML_COLOUR, _FLOOR_COLOUR, _MUTED, _INK = "#e69f00", "#c0392b", "#9aa3af", "#1c2430"
_WIDTH_INCHES, _DPI, _MAX_KINDS = 9.6, 150, 14


class Plot(Figure):
    """A matplotlib figure that a notebook shows even if pyplot was never imported."""

    def png(self) -> bytes:
        buffer = io.BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # names in other scripts are in the tables
            self.savefig(buffer, format="png", dpi=_DPI, metadata={"Software": None})
        return buffer.getvalue()

    def _repr_png_(self) -> bytes:
        return self.png()


def label(text: str, limit: int = 36) -> str:
    """A user's name as a label: short, and never mathtext."""
    text = printable(text)
    return (text if len(text) <= limit else f"{text[: limit - 1]}…").replace("$", r"\$")


def token_time(record: RunRecord) -> Plot | None:
    rows = tables.ab(record)
    if rows.empty:
        return None
    rows, floors = rows[rows["section"] == DECODE], tables.floor(record).set_index("threads")["token_ms"]
    height = 1.1 + 0.3 * (len(rows) + 1.6 * len(floors))
    plot, axes = _canvas(record, "Time for one token's matmuls", height)
    colours, names, places, place = _colours(record), [], [], 0.0
    for threads, floor_ms in floors.items():
        group = rows[rows["threads"] == threads]
        bars = [(row["contender"], row["ms"], colours[row["contender"]]) for row in _records(group)]
        for name, ms, colour in [*bars, ("memory floor", floor_ms, _FLOOR_COLOUR)]:
            hollow: dict[str, Any] = {"fill": False, "hatch": "////"} if colour == _FLOOR_COLOUR else {}
            bar = axes.barh(place, ms, 0.78, color=colour, edgecolor=colour, **hollow)
            axes.bar_label(bar, [f"{figures(ms)} ms"], padding=4)
            names.append(f"{label(name)}, {counted(int(str(threads)), 'thread')}")
            places.append(place)
            place += 1
        place += 0.6
    _name_rows(axes, places, names, "milliseconds (shorter is better)")
    return plot


def speedup(record: RunRecord) -> Plot | None:
    rows = tables.ab(record)
    if rows.empty or rows["speedup"].isna().all():
        return None
    results = _records(rows.dropna(subset="speedup"))
    plot, axes = _canvas(record, "Speed against ggml, with 95% intervals", 1.3 + 0.3 * len(results))
    colours = _colours(record)
    for place, row in enumerate(results):
        colour, low, high = colours[row["contender"]], row["speedup_low"], row["speedup_high"]
        axes.plot([low, high], [place, place], color=colour, linewidth=2.5, solid_capstyle="butt")
        axes.plot(row["speedup"], place, "o", color=colour, markersize=7)
        text = times(row["speedup"]) + (", no difference" if row["verdict"] == "no difference" else "")
        axes.annotate(text, (high, place), (9, 0), textcoords="offset points", va="center")
    axes.axvline(1, color=_GGML_COLOUR, linewidth=2, zorder=1)
    names = [
        f"{row['section']}, {counted(row['threads'], 'thread')}, {label(row['contender'])}" for row in results
    ]
    _name_rows(axes, range(len(results)), names, "times ggml's speed (the line at 1 is ggml)")
    axes.set_xlim(0, 1.22 * max(1, rows["speedup_high"].max()))
    return plot


def kinds(record: RunRecord) -> Plot | None:
    rows, threads = _at_most_threads(budget.by_kind(record))
    if rows.empty:
        return None
    largest = rows.groupby("kind", sort=False)["ms"].max().nlargest(_MAX_KINDS).index
    rows = rows[rows["kind"].isin(largest) & (rows["bytes"] > 0)]
    names, sides = rows["kind"].unique(), rows["contender"].unique()
    height = 1.5 + len(names) * (0.12 + 0.14 * len(sides))
    plot, axes = _canvas(record, f"Where the token goes, on {counted(threads, 'thread')}", height)
    places, thickness, colours = np.arange(len(names)), 0.8 / len(sides), _colours(record)
    handles: list[Any] = []
    for number, side in enumerate(sides):
        offset, ms = (number + 0.5) * thickness - 0.4, rows.loc[rows["contender"] == side, "ms"]
        handles.append(axes.barh(places + offset, ms, 0.92 * thickness, color=colours[side]))
    floor_ms = rows.loc[rows["contender"] == sides[0], "floor_ms"]
    handles.append(axes.vlines(floor_ms, places - 0.45, places + 0.45, color=_FLOOR_COLOUR, linewidth=2))
    _name_rows(axes, places, [label(name) for name in names], "milliseconds in one token")
    _legend(plot, handles, [*map(label, sides), "memory floor"])
    return plot


def layers(record: RunRecord) -> Plot | None:
    rows, threads = _at_most_threads(budget.by_layer(record))
    if rows.empty or (rows := rows[rows["layer"].str.isdigit()])["layer"].nunique() < 2:
        return None
    plot, axes = _canvas(record, f"Time in each layer, on {counted(threads, 'thread')}", 3.3)
    handles, sides, colours = [], rows["contender"].unique(), _colours(record)
    for side in sides:
        own = rows[rows["contender"] == side]
        handles += axes.plot(own["layer"].astype(int), own["ms"], ".-", color=colours[side])
    handles += axes.plot(own["layer"].astype(int), own["floor_ms"], "--", color=_FLOOR_COLOUR)
    axes.set(xlabel="layer", ylabel="milliseconds", ylim=(0, 1.1 * rows[["ms", "floor_ms"]].max().max()))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _legend(plot, handles, [*map(label, sides), "memory floor"])
    return plot


def floor(record: RunRecord) -> Plot | None:
    rows = tables.read_patterns(record)
    counts, patterns = rows["threads"].unique(), rows["pattern"].unique()
    plot, axes = _canvas(record, "What memory delivers, by read pattern", 3.8)
    width, best = 0.84 / len(patterns), rows.groupby("threads")["gb_per_s"].transform("max")
    for row, is_best in zip(_records(rows), rows["gb_per_s"] == best, strict=True):
        offset = (list(patterns).index(row["pattern"]) + 0.5) * width - 0.42
        place = list(counts).index(row["threads"]) + offset
        bar = axes.bar(place, row["gb_per_s"], 0.9 * width, color=_FLOOR_COLOUR if is_best else "#c9ced6")
        if is_best or len(rows) <= 24:
            axes.bar_label(bar, [figures(row["gb_per_s"])], padding=2, fontsize=9)
        style: dict[str, Any] = {
            "fontsize": 8 if len(rows) <= 36 else 6,
            "color": "white" if is_best else _INK,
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
    plot, axes = _canvas(record, f"The {format} ladder, on one thread", 1.7 + 0.34 * len(rows))
    colours = {OURS: _OUR_COLOURS[0], GGML: _GGML_COLOUR, HISTORICAL: _MUTED}
    places = np.arange(len(rows))
    axes.barh(places, rows["gb_per_s"], 0.7, color=[colours[role] for role in rows["role"]])
    handles: list[Any] = axes.plot(rows["in_cache_gb_per_s"], places, "D", color=_INK, fillstyle="none")
    texts = [
        f"{figures(rate)} GB/s" + ("" if pd.isna(ratio) else f", {times(ratio)} ggml")
        for rate, ratio in zip(rows["gb_per_s"], rows["speedup"], strict=True)
    ]
    margin = axes.secondary_yaxis("right")
    margin.set_ticks(places, texts)
    margin.tick_params(length=0)
    margin.spines["right"].set_visible(False)
    if best := rates.best_floor(record, race):
        floor_gb_per_s = race.nbytes / rates.median_seconds(record, race, best) / 1e9
        handles.append(axes.axvline(floor_gb_per_s, color=_FLOOR_COLOUR, linestyle="--"))
    _name_rows(
        axes, places, [label(name) for name in rows["contender"]], "GB/s of weights (longer is better)"
    )
    _legend(plot, handles, ["the same kernel in cache", "memory floor"])
    return plot


# Each drawing, and its caption in a report. A drawing is None if the run has nothing to show in it.
PLOTS: dict[str, tuple[Callable[[RunRecord], Plot | None], str]] = {
    "token": (
        token_time,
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
}


def _canvas(record: RunRecord, title: str, height_inches: float) -> tuple[Plot, Axes]:
    plot = Plot((_WIDTH_INCHES, height_inches), layout="constrained", facecolor="white")
    axes = plot.add_subplot()
    axes.set_title(title, loc="left", fontweight="bold", fontsize=12, color=_INK, pad=20)
    # A plot is often shared without its report, so it carries its own cautions.
    marks = ["INVALID RUN"] * bool(record.invalid_reasons) + ["synthetic weights"] * record.model.synthetic
    about = " · ".join([*marks, label(subject(record), 52)])
    axes.annotate(about, (0, 1), (0, 6), "axes fraction", "offset points", fontsize=9, color="#586373")
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(_MUTED)
    axes.tick_params(length=0, pad=5)
    axes.grid(color="#e7eaef")
    axes.set_axisbelow(True)
    return plot, axes


def _name_rows(axes: Axes, places: Any, names: Sequence[str], unit: str) -> None:
    axes.set_yticks(places, names)
    axes.set(xlabel=unit, ylim=(max(places) + 0.7, -0.7))
    axes.margins(x=0.12)
    axes.grid(False, axis="y")


def _legend(plot: Plot, handles: Sequence[Any], names: Sequence[str]) -> None:
    plot.legend(handles, names, loc="outside lower center", ncols=len(names), frameon=False)


def _colours(record: RunRecord) -> dict[str, str]:
    ours = dict.fromkeys(e.label for race in record.races for e in race.with_role(OURS))
    return {name: _OUR_COLOURS[i % len(_OUR_COLOURS)] for i, name in enumerate(ours)} | {GGML: _GGML_COLOUR}


def _at_most_threads(rows: pd.DataFrame) -> tuple[pd.DataFrame, int]:
    if rows.empty:
        return rows, 0
    return rows[rows["threads"] == rows["threads"].max()], int(rows["threads"].max())


def _records(rows: pd.DataFrame) -> list[dict[Any, Any]]:
    return rows.to_dict("records")
