"""Bars that take a plot's whole width, each under its name and its figure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from bankml.report.canvas import FLOOR_COLOUR, INK, Plot, label, legend, noted_panels

_ROW_INCHES, _AXIS_INCHES, _TITLE_INCHES = 0.36, 0.5, 0.26
_LINE_LETTERS, _SMALL_LINE_LETTERS = 56, 68
_LIMIT: dict[str, Any] = {"color": FLOOR_COLOUR, "marker": "|", "markersize": 9, "markeredgewidth": 2.5}
_IN_CACHE: dict[str, Any] = {"color": INK, "marker": "D", "markersize": 5, "fillstyle": "none"}


@dataclass(frozen=True)
class Bar:
    name: str
    value: float
    text: str
    colour: str
    low: float = np.nan
    high: float = np.nan
    limit: float = np.nan  # a floor or a roof
    in_cache: float = np.nan


def bar_plot(
    heading: str, about: str, panels: Mapping[str, Sequence[Bar]], unit: str, limit: str = "memory floor"
) -> Plot:
    """A panel under each title, which may be empty."""
    heights = (_AXIS_INCHES + _TITLE_INCHES * bool(t) + _ROW_INCHES * len(own) for t, own in panels.items())
    counts = [len(own) for own in panels.values()]
    plot, grid = noted_panels(heading, about, sum(heights), nrows=len(panels), height_ratios=counts)
    for panel, (title, own) in zip(grid, panels.items(), strict=True):
        panel.set_title(title, loc="left", fontsize=10, fontweight="bold", color=INK, pad=3)
        panel.set_xlabel(unit)
        _panel(panel, own)
    marks = {
        "95% interval": ("low", Line2D([], [], color=INK)),
        limit: ("limit", Line2D([], [], linestyle="", **_LIMIT)),
        "in cache": ("in_cache", Line2D([], [], linestyle="", **_IN_CACHE)),
    }
    every = [bar for own in panels.values() for bar in own]
    used = [name for name, (field, _) in marks.items() if any(np.isfinite(getattr(b, field)) for b in every)]
    legend(plot, [marks[name][1] for name in used], used)
    return plot


def name_line(axes: Axes, place: float, name: str, text: str) -> None:
    """Above a row's mark: its name, then its figure. At the right, that would seem to label the limit."""
    line: dict[str, Any] = {"va": "bottom", "in_layout": False}
    line["fontsize"] = 10 if len(name + text) <= _LINE_LETTERS else 8.5
    shown = label(name, max(12, _SMALL_LINE_LETTERS - len(text)))
    named = axes.text(0.005, place - 0.2, shown, transform=axes.get_yaxis_transform(), **line)
    axes.annotate(text, (1, 0), (10, 0), xycoords=named, textcoords="offset points", color=INK, **line)


def unnamed_rows(axes: Axes, count: int) -> None:
    axes.set(yticks=[], ylim=(count - 0.65, -0.7))
    axes.spines["left"].set_visible(False)


def _panel(axes: Axes, bars: Sequence[Bar]) -> None:
    places = np.arange(len(bars))
    values, lows, highs, limits, cached = np.array(
        [(bar.value, bar.low, bar.high, bar.limit, bar.in_cache) for bar in bars], float
    ).T
    axes.barh(places, values, 0.36, color=[bar.colour for bar in bars])
    axes.hlines(places, lows, highs, color=INK)
    axes.plot(limits, places, linestyle="", gid="limit", **_LIMIT)
    axes.plot(cached, places, linestyle="", gid="in cache", **_IN_CACHE)
    for place, bar in enumerate(bars):
        name_line(axes, place, bar.name, bar.text)
    axes.set_xlim(0, 1.03 * np.nanmax([values, highs, limits, cached]))
    axes.locator_params("x", nbins=6)
    unnamed_rows(axes, len(bars))
