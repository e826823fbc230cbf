"""The roofline: arithmetic done in a second, against arithmetic done on each byte read."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import LogLocator, NullFormatter

from bankml.bench.records import DECODE, END_TO_END_DECODE, END_TO_END_PREFILL, GGML, OURS, PREFILL, RunRecord
from bankml.report import rates
from bankml.report.canvas import FLOOR_COLOUR, Plot, canvas, colours_of, label, legend
from bankml.report.frames import figures
from bankml.report.wording import counted


def roofline(record: RunRecord, _: pd.DataFrame) -> Plot | None:
    """Of the matmuls alone if they were timed, and otherwise of the whole model."""
    alone = bool(record.section(DECODE))
    sections = (DECODE, PREFILL) if alone else (END_TO_END_DECODE, END_TO_END_PREFILL)
    if not (decode := max(record.section(sections[0]), key=lambda race: race.threads, default=None)):
        return None
    races = [decode, *(race for race in record.section(sections[1]) if race.threads == decode.threads)]
    races = [race for race in races if race.with_role(OURS, GGML)]
    if not races:
        return None
    int8 = all(rates.products(record, race) for race in races)
    title = f"Roofline of the {'matmuls' if alone else 'whole model'}, on {counted(decode.threads, 'thread')}"
    plot, axes = canvas(record, title, 3.1, whole_model=not alone)
    points, ticks = dict[str, list[tuple[float, float]]](), {}
    for race in races:
        products = rates.products(record, race, int8)
        intensity = products / race.nbytes
        ticks[intensity] = f"{figures(intensity)}\n{'decode' if race is decode else 'prefill'}"
        for entry in race.with_role(OURS, GGML):
            rate = products / rates.median_seconds(record, race, entry) / 1e9
            points.setdefault(entry.label, []).append((intensity, rate))
    colours, names = colours_of(record), [label(name, 24) for name in points]
    handles: list[Any] = [
        axes.plot(*zip(*own, strict=True), "o:", color=colours[name])[0] for name, own in points.items()
    ]
    gb_per_s, roof = rates.floor_rate(record, decode) / 1e9, np.nan
    if int8:
        roof = (
            rates.roof_rate(races[-1]) if races[-1].peak else rates.best_roof(record, decode.threads)
        ) / 1e9
    left, right = min(ticks) / 3, max(ticks) * 3
    ridge = np.fmin(right, roof / gb_per_s)  # where the slope meets the roof
    slope = np.array([min(left, ridge / 2), ridge])
    handles += axes.plot(slope, slope * gb_per_s, color=FLOOR_COLOUR, linestyle="--", gid="floor")
    names.append("memory floor")
    if np.isfinite(roof):
        handles += axes.plot([min(ridge, max(ticks)), right], [roof, roof], color=FLOOR_COLOUR, gid="roof")
        names.append("int8 roof")
    heights = [rate for own in points.values() for _, rate in own]
    top = np.nanmax([3 * max(heights), 1.4 * roof])
    axes.set(xscale="log", yscale="log", xlim=(left, right), ylim=(min(heights) / 2, top))
    axes.set(xlabel="products for each byte read", ylabel="G products/s")
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.set_xticks([], minor=True)
    axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
    axes.yaxis.set_major_formatter("{x:g}")
    legend(plot, handles, names)
    return plot
