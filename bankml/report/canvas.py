"""What all pictures share. They are narrow enough for a phone, and drawn without pyplot or a display."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox, offset_copy

from bankml.bench.records import GGML, OURS, PEER, RunRecord
from bankml.bench.validity import uncompared
from bankml.report.document import printable
from bankml.report.wording import subject

OUR_COLOURS = ("#1f6fc5", "#1a9e77", "#8a5cc2", "#d4679f", "#56b4e9")
GGML_COLOUR, FLOOR_COLOUR, MUTED, INK, NOTE_COLOUR = "#e69f00", "#c0392b", "#9aa3af", "#1c2430", "#586373"
_PEER_COLOURS = ("#8c6d46", "#5f6b7a", "#b5a642")
# At this width a point is a phone's pixel.
_WIDTH_INCHES, _DPI, _NOTEBOOK_PIXELS = 4.8, 300, 520
_TITLE_LETTERS, _NOTE_LETTERS, _LEGEND_LETTERS = 50, 64, 56  # in a line
_TITLE_INCHES, _NOTE_INCHES, _LEGEND_INCHES = 0.21, 0.16, 0.21  # of a line


class Plot(Figure):
    """A matplotlib figure that a notebook shows even if pyplot was never imported."""

    def png(self) -> bytes:
        return self._saved("png", dpi=_DPI, metadata={"Software": None})

    def svg(self) -> bytes:
        """Its text stays text, and the same plot gives the same bytes."""
        with rc_context({"svg.fonttype": "none", "svg.hashsalt": "bankml"}):
            return self._saved("svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))

    def get_tightbbox(self, *args: Any, **options: Any) -> Bbox:
        """Once pyplot is imported, a notebook crops a figure to this. The heading holds its cautions."""
        return self.bbox_inches.frozen()

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return self.png(), {"width": _NOTEBOOK_PIXELS}

    def _saved(self, format: str, **options: Any) -> bytes:
        buffer = io.BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # names in other scripts are in the tables
            self.savefig(buffer, format=format, **options)
        return buffer.getvalue()


def label(text: str, limit: int = 36) -> str:
    """A user's name as a label: short, and never mathtext."""
    text = printable(text)
    return (text if len(text) <= limit else f"{text[: limit - 1]}…").replace("$", r"\$")


def canvas(
    record: RunRecord, title: str, height_inches: float, whole_model: bool = False
) -> tuple[Plot, Axes]:
    return noted_canvas(title, note_of(record, whole_model), height_inches)


def note_of(record: RunRecord, whole_model: bool = False) -> str:
    """A plot is often shared without its report, so it carries its own cautions."""
    marks = ["INVALID RUN"] * bool(record.invalid_reasons) + ["synthetic weights"] * record.model.synthetic
    marks += ["logits not compared"] * bool(whole_model and uncompared(record))
    return " · ".join([*marks, label(subject(record), 52)])


def noted_canvas(title: str, about: str, height_inches: float) -> tuple[Plot, Axes]:
    plot, (axes,) = noted_panels(title, about, height_inches)
    return plot, axes


def noted_panels(title: str, about: str, height_inches: float, **grid: Any) -> tuple[Plot, list[Axes]]:
    """The height is that of the axes with their labels. The headings and a legend add their own."""
    titles = textwrap.wrap(title, _TITLE_LETTERS)
    notes = [part for line in about.split("\n") for part in textwrap.wrap(line, _NOTE_LETTERS)]
    plot = Plot((_WIDTH_INCHES, height_inches), layout="constrained", facecolor="white")
    drop = _TITLE_INCHES * len(titles)

    def write(lines: Sequence[str], inches: float, **font: Any) -> None:
        corner = offset_copy(plot.transFigure, plot, 0.04, -inches)
        plot.text(0, 1, "\n".join(lines), transform=corner, va="top", in_layout=False, **font)

    write(titles, 0.02, fontweight="bold", fontsize=10.5, color=INK)
    write(notes, 0.02 + drop, fontsize=9, color=NOTE_COLOUR)
    _grow(plot, drop + _NOTE_INCHES * len(notes) + 0.06, heading=True)
    return plot, [_styled(axes) for axes in plot.subplots(squeeze=False, **grid).flat]


def _grow(plot: Plot, inches: float, heading: bool = False) -> None:
    engine = plot.get_layout_engine()
    assert isinstance(engine, ConstrainedLayoutEngine)
    laid_out = engine.get()["rect"][3] * plot.get_figheight() + (0 if heading else inches)
    plot.set_figheight(plot.get_figheight() + inches)
    engine.set(rect=(0, 0, 1, laid_out / plot.get_figheight()))


def _styled(axes: Axes) -> Axes:
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(MUTED)
    axes.tick_params(which="both", length=0, pad=4)
    axes.grid(color="#e7eaef")
    axes.set_axisbelow(True)
    return axes


def name_rows(axes: Axes, places: Any, names: Sequence[str], unit: str) -> None:
    axes.set_yticks(places, names)
    axes.set(xlabel=unit, ylim=(max(places) + 0.7, -0.7))
    axes.grid(False, axis="y")


def layer_grid(axes: Axes, values: Any, names: Sequence[str], **colouring: Any) -> Any:
    """A heat map of (names, layers). Returns its mesh, for a colour bar."""
    mesh = axes.pcolormesh(*(np.arange(count + 1) - 0.5 for count in values.shape[::-1]), values, **colouring)
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 4, 5], min_n_ticks=1))
    axes.grid(False)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return mesh


def legend(plot: Plot, handles: Sequence[Any], names: Sequence[str]) -> None:
    if not names:
        return
    widths = sorted((len(name) + 5 for name in names), reverse=True)
    columns = max(1, sum(sum(widths[: count + 1]) <= _LEGEND_LETTERS for count in range(len(names))))
    tight: dict[str, Any] = {"columnspacing": 1, "handlelength": 1.4, "handletextpad": 0.5, "borderpad": 0}
    plot.legend(handles, names, loc="outside lower center", ncols=columns, frameon=False, **tight)
    _grow(plot, _LEGEND_INCHES * -(-len(names) // columns))


def colours_of(record: RunRecord) -> dict[str, str]:
    colours: dict[str, str] = {}
    for role, palette in (OURS, OUR_COLOURS), (GGML, [GGML_COLOUR]), (PEER, _PEER_COLOURS):
        names = dict.fromkeys(entry.label for race in record.rated_races for entry in race.with_role(role))
        colours |= zip(names, cycle(palette))
    return colours
