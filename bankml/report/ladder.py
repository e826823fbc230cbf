"""The section on every kernel for the model's main format."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bankml.bench.records import GGML, HISTORICAL, LADDER, LADDER_CEILING, OURS, RunRecord
from bankml.report import rates
from bankml.report.canvas import (
    FLOOR_COLOUR,
    GGML_COLOUR,
    INK,
    MUTED,
    OUR_COLOURS,
    Plot,
    canvas,
    figures_beside,
    label,
    legend,
    name_rows,
)
from bankml.report.document import Block, Heading, Paragraph
from bankml.report.frames import figures
from bankml.report.tables import RESULT_COLUMNS, extent, results, results_table
from bankml.report.wording import against


def table(record: RunRecord) -> pd.DataFrame:
    return results(record, record.section(LADDER), LADDER_CEILING)


def blocks(record: RunRecord, rows: pd.DataFrame) -> Iterator[Block]:
    format = record.model.matmuls[record.section(LADDER)[0].matmuls[0]].format
    yield Heading(f"The {format} ladder")
    text = f"Every kernel that this machine runs, on one thread, through {extent(record, rows)}."
    if (rows["role"] == HISTORICAL).any():
        text += (
            " The historical row is the scalar loop that ggml ran on x86 until llama-cpp-python 0.3.36. "
            "Large speed-ups were once claimed against it; it is not today's baseline."
        )
    yield Paragraph(text)
    yield results_table(rows, RESULT_COLUMNS)


def paragraphs(record: RunRecord) -> list[str]:
    rows = [row for row in table(record).to_dict("records") if row["role"] == OURS]
    if not rows:
        return ["No contender of bankml's has a speed in this run."]
    best = min(rows, key=lambda row: row["ms"])
    ratio = f": {against(best, GGML)}" if record.section(LADDER)[0].with_role(GGML) else ""
    return [
        f"On one thread, the fastest rung is {best['kernels']}, at {figures(best['gb_per_s'])} GB/s{ratio}."
    ]


def draw(record: RunRecord, rows: pd.DataFrame) -> Plot:
    format = label(record.model.matmuls[record.section(LADDER)[0].matmuls[0]].format)
    plot, axes = canvas(record, f"The {format} ladder, on one thread", 1.7 + 0.34 * len(rows))
    colours = {OURS: OUR_COLOURS[0], GGML: GGML_COLOUR, HISTORICAL: MUTED}
    draw_rungs(
        plot, axes, record, rows.assign(colour=rows["role"].map(colours), name=rows["contender"].map(label))
    )
    return plot


def draw_rungs(plot: Plot, axes: Axes, record: RunRecord, rows: pd.DataFrame) -> None:
    """`rows` are the table's, each with a `colour` and a `name`."""
    places = np.arange(len(rows))
    axes.barh(places, rows["gb_per_s"], 0.7, color=list(rows["colour"]))
    handles: list[Any] = axes.plot(rows["in_cache_gb_per_s"], places, "D", color=INK, fillstyle="none")
    figures_beside(axes, rows, "gb_per_s", " GB/s", GGML)
    floors = _floor_lines(axes, record)
    name_rows(axes, places, list(rows["name"]), "GB/s of weights (longer is better)")
    legend(plot, [*handles, *floors.values()], ["the same kernel in cache", *floors])


def _floor_lines(axes: Axes, record: RunRecord) -> dict[str, Any]:
    """On a ladder's axis of GB/s, by their names in the legend."""
    race = record.section(LADDER)[0]
    best = rates.best_floor(record, race)
    assert best is not None  # a ladder's race always has one
    seconds = rates.median_seconds(record, race, best)
    lines = {"memory floor": axes.axvline(race.nbytes / seconds / 1e9, color=FLOOR_COLOUR, linestyle="--")}
    if record.gpu and not record.gpu.software:
        lines["the GPU's"] = axes.axvline(rates.gpu_rate(record.gpu) / 1e9, color=FLOOR_COLOUR, linestyle=":")
    return lines
