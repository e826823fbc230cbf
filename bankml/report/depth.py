"""The section on decoding at each depth of the KV cache."""

from collections.abc import Iterator

import pandas as pd

from bankml.bench.records import DEPTH, GGML, OURS, RunRecord
from bankml.report.canvas import FLOOR_COLOUR, Plot, canvas, colours_of, label, legend
from bankml.report.document import Block, Heading, Paragraph
from bankml.report.speeds import (
    DEPTH_COLUMN,
    SYNTHETIC_CACHE,
    beside_llama,
    last_race,
    rate_of,
    speed_row,
    speed_table,
)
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
        yield Paragraph(f"Decoding {tokens} at each depth, on {threads}.{filled}{unverified(record)}")
        yield speed_table(own, DEPTH_COLUMN)


def draw(record: RunRecord, rows: pd.DataFrame) -> Plot:
    most, colours = rows["threads"].max(), colours_of(record)
    plot, axes = canvas(record, f"Decoding at depth, on {counted(most, 'thread')}", 3.9, whole_model=True)
    handles, names = [], []
    for _, own in rows.groupby(["threads", "contender"], sort=False):
        side, threads = own["contender"].iloc[0], own["threads"].iloc[0]
        line, where = ("o-", "") if threads == most else ("o:", f" on {threads}")
        handles += axes.plot(own["depth"], own["tokens_per_s"], line, color=colours[side], markersize=4)
        names.append(label(side) + where)
        band = own["tokens_per_s_low"], own["tokens_per_s_high"]
        axes.fill_between(own["depth"], *band, color=colours[side], alpha=0.18, linewidth=0)
    handles += axes.plot(own["depth"], own["floor_tokens_per_s"], "--", color=FLOOR_COLOUR)
    filled = " (filled with random numbers)" * bool(rows["synthetic_cache"].any())
    top = 1.1 * rows[["tokens_per_s", "floor_tokens_per_s"]].max().max()
    axes.set(xlabel=f"tokens in the KV cache{filled}", ylabel="tokens a second", ylim=(0, top))
    legend(plot, handles, [*names, "memory floor"])
    return plot


def sentences(record: RunRecord) -> Iterator[str]:
    rows = table(record)
    if not rows.empty:
        deepest = last_race(rows[rows["depth"] == rows["depth"].max()], DEPTH)
        yield (
            f"At a depth of {deepest[0]['depth']:,}, the {deepest[0]['contender']} kernels decode "
            f"{rate_of(deepest[0])} tokens a second{beside_llama(deepest, rows)}"
        )
