"""Every type's ratio, with its interval."""

from itertools import cycle

import pandas as pd
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from bankml.bench.ab.judging import CHANGES
from bankml.bench.ab.records import AbRecord
from bankml.report.ab.tables import ALL
from bankml.report.ab.wording import batch_name, differing_flags, subject
from bankml.report.canvas import INK, OUR_COLOURS, Plot, label, legend, name_rows, noted_canvas

_LEAST_SPAN = 1.05


def draw(record: AbRecord, table: pd.DataFrame) -> Plot | None:
    rows = table[(table["kind"] == ALL) & table["speedup"].notna()]
    if rows.empty:
        return None
    formats, batches = list(rows["format"].unique()), sorted(rows["batch"].unique())
    marks = ["INVALID RUN"] * bool(record.invalid_reasons) + ["CPU flags differ"] * any(
        differing_flags(record)
    )
    about = " · ".join([*marks, label(subject(record), 60)]) + "\nFilled marks are changes. Bars are 95%."
    height = 0.7 + len(formats) * (0.1 + 0.06 * len(batches))
    plot, axes = noted_canvas("AFTER's speed over BEFORE's", about, height)
    handles = []
    for number, (batch, colour) in enumerate(zip(batches, cycle(OUR_COLOURS))):
        own = rows[rows["batch"] == batch]
        places = own["format"].map(formats.index) + 0.8 * (number + 0.5) / len(batches) - 0.4
        faces = [colour if verdict in CHANGES else "white" for verdict in own["verdict"]]
        axes.hlines(places, own["speedup_low"], own["speedup_high"], color=colour, linewidth=1.2)
        axes.scatter(own["speedup"], places, 16, faces, edgecolors=colour, zorder=3)
        handles += axes.plot([], [], "o-", color=colour, markersize=4)
    for place in range(1, len(formats), 2):
        axes.axhspan(place - 0.5, place + 0.5, color="#f4f6f9", zorder=0)
    axes.axvline(1, color=INK, linewidth=0.8)
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    axes.set_xlim(low := min(low, 1 / _LEAST_SPAN), high := max(high, _LEAST_SPAN))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)) if high > 4 * low else MaxNLocator(5))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    name_rows(axes, range(len(formats)), [label(name, 14) for name in formats], "Further right is faster")
    legend(plot, handles, list(map(batch_name, batches)))
    return plot
