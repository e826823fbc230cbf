"""The section on decoding at each depth of the KV cache."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from bankml.bench.records import DEPTH, GGML, OURS, RunRecord
from bankml.report import rates
from bankml.report.bars import bar_plot
from bankml.report.canvas import FLOOR_COLOUR, Plot, canvas, colours_of, label, legend, note_of
from bankml.report.document import Block, Heading, Paragraph
from bankml.report.speeds import DEPTH_COLUMN, SYNTHETIC_CACHE, speed_bars, speed_row, speed_table
from bankml.report.wording import counted, unverified


def table(record: RunRecord) -> pd.DataFrame:
    races = record.section(DEPTH)
    return pd.DataFrame(
        speed_row(record, race, entry) for race in races for entry in race.with_role(OURS, GGML)
    )


def blocks(record: RunRecord, rows: pd.DataFrame) -> Iterator[Block]:
    tokens = counted(rows["tokens"].iloc[0], "token")
    filled = f" {SYNTHETIC_CACHE}" * bool(rows["synthetic_cache"].any())
    yield Heading("Depth")
    for _, own in rows.groupby("threads"):
        threads = counted(own["threads"].iloc[0], "thread")
        yield Paragraph(f"Decode of {tokens} at each depth, on {threads}.{filled}{unverified(record)}")
        yield speed_table(own, DEPTH_COLUMN, record.section(DEPTH)[0].in_cache)


def draw(record: RunRecord, rows: pd.DataFrame) -> Plot:
    most, colours = rows["threads"].max(), colours_of(record)
    plot, axes = canvas(record, f"Decode by depth, on {counted(most, 'thread')}", 2.9, whole_model=True)
    handles, names = [], []
    for _, own in rows.groupby(["threads", "contender"], sort=False):
        side, threads = own["contender"].iloc[0], own["threads"].iloc[0]
        line, where = ("o-", "") if threads == most else ("o:", f" on {threads}")
        handles += axes.plot(own["depth"], own["tokens_per_s"], line, color=colours[side], markersize=4)
        names.append(label(side, 24) + where)
        band = own["tokens_per_s_low"], own["tokens_per_s_high"]
        axes.fill_between(own["depth"], *band, color=colours[side], alpha=0.18, linewidth=0)
    races = [race for race in record.section(DEPTH) if race.threads == most]
    if not races[0].in_cache:
        depths, per_byte = np.array([(race.depth, race.tokens / race.nbytes) for race in races]).T
        handles += axes.plot(depths, per_byte * rates.floor_rate(record, races[0]), "--", color=FLOOR_COLOUR)
        low, high = rates.read_range(record, most)
        axes.fill_between(depths, per_byte * low, per_byte * high, color=FLOOR_COLOUR, alpha=0.1, linewidth=0)
        names.append("memory floor")
    filled = " (random numbers)" * bool(rows["synthetic_cache"].any())
    axes.set(xlabel=f"tokens in the KV cache{filled}", ylabel="tokens/s", ylim=(0, None))
    legend(plot, handles, names)
    return plot


def draw_deepest(record: RunRecord) -> Plot | None:
    """Every contender at the greatest depth."""
    if (rows := table(record)).empty:
        return None
    rows = rows[rows["depth"] == rows["depth"].max()]
    panels, first = {"": speed_bars(record, rows, record.section(DEPTH)[0].in_cache)}, rows.iloc[0]
    title = f"Decode at depth {first['depth']:,}, on {counted(first['threads'], 'thread')}"
    return bar_plot(title, note_of(record), panels, "tokens/s")
