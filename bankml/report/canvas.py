"""What all of a run's pictures share. They are drawn without pyplot, so they need no display."""

import io
import warnings
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bankml.bench.records import GGML, OURS, PEER, RunRecord
from bankml.bench.validity import uncompared
from bankml.report.document import printable
from bankml.report.frames import figures
from bankml.report.wording import subject, times

OUR_COLOURS = ("#1f6fc5", "#1a9e77", "#8a5cc2", "#d4679f", "#56b4e9")
GGML_COLOUR, FLOOR_COLOUR, MUTED, INK = "#e69f00", "#c0392b", "#9aa3af", "#1c2430"
_PEER_COLOURS = ("#8c6d46", "#5f6b7a", "#b5a642")
_WIDTH_INCHES, _DPI = 9.6, 150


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


def canvas(
    record: RunRecord, title: str, height_inches: float, panels: int = 1, whole_model: bool = False
) -> tuple[Plot, Axes]:
    """A plot is often shared without its report, so it carries its own cautions."""
    marks = ["INVALID RUN"] * bool(record.invalid_reasons) + ["synthetic weights"] * record.model.synthetic
    marks += ["logits not compared"] * bool(whole_model and uncompared(record))
    about = " · ".join([*marks, label(subject(record), 52)])
    return noted_canvas(title, about, height_inches, panels)


def noted_canvas(title: str, about: str, height_inches: float, panels: int = 1) -> tuple[Plot, Axes]:
    """A plot, and the first of its panels."""
    plot = Plot((_WIDTH_INCHES, height_inches), layout="constrained", facecolor="white")
    axes = plot.add_subplot(1, panels, 1)
    axes.set_title(title, loc="left", fontweight="bold", fontsize=12, color=INK, pad=20)
    note = axes.annotate(about, (0, 1), (0, 6), "axes fraction", "offset points", fontsize=9, color="#586373")
    note.set_in_layout(panels == 1)  # or it would push the next panel aside
    return plot, style(axes)


def style(axes: Axes) -> Axes:
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(MUTED)
    axes.tick_params(length=0, pad=5)
    axes.grid(color="#e7eaef")
    axes.set_axisbelow(True)
    return axes


def name_rows(axes: Axes, places: Any, names: Sequence[str], unit: str) -> None:
    axes.set_yticks(places, names)
    axes.set(xlabel=unit, ylim=(max(places) + 0.7, -0.7))
    axes.margins(x=0.12)
    axes.grid(False, axis="y")


def legend(plot: Plot, handles: Sequence[Any], names: Sequence[str]) -> None:
    tight: dict[str, Any] = {"columnspacing": 1, "handlelength": 1} if len(names) > 5 else {}
    plot.legend(handles, names, loc="outside lower center", ncols=len(names), frameon=False, **tight)


def colours_of(record: RunRecord) -> dict[str, str]:
    colours: dict[str, str] = {}
    for role, palette in (OURS, OUR_COLOURS), (GGML, [GGML_COLOUR]), (PEER, _PEER_COLOURS):
        names = dict.fromkeys(entry.label for race in record.rated_races for entry in race.with_role(role))
        colours |= zip(names, cycle(palette))
    return colours


def figures_beside(axes: Axes, rows: pd.DataFrame, column: str, unit: str, baseline: str) -> None:
    texts = [
        f"{figures(value)}{unit}" + ("" if pd.isna(ratio) else f", {times(ratio)} {baseline}")
        for value, ratio in zip(rows[column], rows["speedup"], strict=True)
    ]
    margin = axes.secondary_yaxis("right")
    margin.set_ticks(range(len(rows)), texts)
    margin.tick_params(length=0)
    margin.spines["right"].set_visible(False)
