"""The section on every kernel for the model's main format."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from bankml.bench.records import GGML, HISTORICAL, LADDER, LADDER_CEILING, OURS, RunRecord
from bankml.report.bars import Bar, bar_plot
from bankml.report.canvas import GGML_COLOUR, MUTED, OUR_COLOURS, Plot, label, note_of
from bankml.report.document import Block, Heading, Paragraph
from bankml.report.frames import figures
from bankml.report.tables import extent, results, results_table
from bankml.report.wording import with_ratio


def table(record: RunRecord) -> pd.DataFrame:
    return results(record, record.section(LADDER), LADDER_CEILING)


def blocks(record: RunRecord, rows: pd.DataFrame) -> Iterator[Block]:
    yield Heading("Kernel ladder")
    text = f"Every {_format(record)} kernel that runs here, on one thread, through {extent(record, rows)}."
    if (rows["role"] == HISTORICAL).any():
        text += (
            " The historical row is ggml's scalar loop until llama-cpp-python 0.3.36, not today's baseline."
        )
    yield Paragraph(text)
    yield results_table(rows, {}, record.section(LADDER)[0].in_cache)


def draw(record: RunRecord, rows: pd.DataFrame) -> Plot:
    colours = dict.fromkeys(rows.loc[rows["role"] == OURS, "contender"], OUR_COLOURS[0])
    return draw_rungs(record, rows, f"The {label(_format(record))} ladder, on one thread", colours)


def draw_rungs(record: RunRecord, rows: pd.DataFrame, title: str, colours: Mapping[str, str]) -> Plot:
    """`rows` are the table's. ggml has its own colour, and any other that `colours` lacks is grey."""
    in_cache = record.section(LADDER)[0].in_cache
    bars = [
        Bar(
            row["contender"],
            row["gb_per_s"],
            with_ratio(f"{figures(row['gb_per_s'])} GB/s", row),
            GGML_COLOUR if row["role"] == GGML else colours.get(row["contender"], MUTED),
            limit=np.nan if in_cache else row["gb_per_s"] / row["share_of_floor"],
            in_cache=row["in_cache_gb_per_s"],
        )
        for row in rows.to_dict("records")
    ]
    return bar_plot(title, note_of(record), {"": bars}, "GB/s of weights")


def _format(record: RunRecord) -> str:
    return record.model.matmuls[record.section(LADDER)[0].matmuls[0]].format
