"""The plots that only the lab draws."""

from collections.abc import Collection

import pandas as pd

from bankml.bench.records import DEPTH, GGML, RunRecord
from bankml.report import depth, ladder
from bankml.report.bars import Bar, draw_bars, height_of
from bankml.report.canvas import GGML_COLOUR, MUTED, OUR_COLOURS, Plot, canvas, label, noted_canvas
from bankml.report.frames import figures
from bankml.report.speeds import speed_bars
from bankml.report.wording import counted, with_ratio


def race_plot(record: RunRecord, entered: Collection[str]) -> Plot:
    rows = ladder.table(record).sort_values("ms")
    threads = counted(rows["threads"].iloc[0], "thread")
    title = f"{label(record.model.main_format)} kernels, one token on {threads}"
    return ladder.draw_rungs(record, rows, title, dict.fromkeys(entered, OUR_COLOURS[0]))


def op_race_plot(rows: pd.DataFrame, entered: Collection[str], title: str, note: str) -> Plot:
    colours = dict.fromkeys(entered, OUR_COLOURS[0]) | {GGML: GGML_COLOUR}
    bars = [
        Bar(
            row["contender"],
            1 / row["ms"],
            with_ratio(figures(1 / row["ms"]), row),
            colours.get(row["contender"], MUTED),
            limit=1 / row["ms"] / row["share_of_floor"],
        )
        for row in rows.sort_values("ms").to_dict("records")
    ]
    plot, axes = noted_canvas(title, label(note, 120), height_of({"": bars}))
    draw_bars(plot, axes, {"": bars}, "calls a millisecond")
    return plot


def decode_plot(record: RunRecord) -> Plot | None:
    """Every contender at the greatest depth."""
    rows = depth.table(record)
    if rows.empty:
        return None
    rows = rows[rows["depth"] == rows["depth"].max()]
    panels, first = {"": speed_bars(record, rows, record.section(DEPTH)[0].in_cache)}, rows.iloc[0]
    title = f"Decode at depth {first['depth']:,}, on {counted(first['threads'], 'thread')}"
    plot, axes = canvas(record, title, height_of(panels))
    draw_bars(plot, axes, panels, "tokens/s")
    return plot
