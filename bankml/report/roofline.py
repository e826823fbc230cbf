"""The roofline: arithmetic done in a second, against arithmetic done on each byte read."""

from typing import Any

import numpy as np
import pandas as pd

from bankml.bench.records import DECODE, GGML, OURS, PREFILL, RunRecord
from bankml.report import floor, rates
from bankml.report.canvas import FLOOR_COLOUR, Plot, canvas, colours_of, label, legend
from bankml.report.frames import figures
from bankml.report.wording import counted


def roofline(record: RunRecord, budget: pd.DataFrame) -> Plot:
    threads = budget["threads"].max()
    gb_per_s = floor.table(record).set_index("threads")["gb_per_s"][threads]
    plot, axes = canvas(record, f"The roofline, on {counted(threads, 'thread')}", 4.4)
    points: dict[str, list[tuple[float, float]]] = {}
    ticks = {}
    for race in (race for race in record.section(DECODE, PREFILL) if race.threads == threads):
        matmuls = (record.model.matmuls[index] for index in race.matmuls)
        products = race.tokens * sum(matmul.rows * matmul.cols for matmul in matmuls)
        intensity = products / race.nbytes
        ticks[intensity] = f"{figures(intensity)}\n{race.section}, {counted(race.tokens, 'token')}"
        for entry in race.with_role(OURS, GGML):
            rate = products / rates.median_seconds(record, race, entry) / 1e9
            points.setdefault(entry.label, []).append((intensity, rate))
    colours, span = colours_of(record), np.array([min(ticks) / 3, max(ticks) * 3])
    handles: list[Any] = [
        axes.plot(*zip(*own, strict=True), "o:", color=colours[name])[0] for name, own in points.items()
    ]
    handles += axes.plot(span, span * gb_per_s, color=FLOOR_COLOUR)
    heights = [rate for own in points.values() for _, rate in own]
    axes.set(xscale="log", yscale="log", xlim=span, ylim=(min(heights) / 2, max(heights) * 3))
    axes.set(xlabel="multiply-adds for each byte of weights", ylabel="billions of multiply-adds a second")
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.set_xticks([], minor=True)
    legend(plot, handles, [*map(label, points), f"what memory can feed, at {figures(gb_per_s)} GB/s"])
    return plot
