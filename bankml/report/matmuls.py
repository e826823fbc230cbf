"""The section on the matmuls of decode and prefill, against ggml's."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from bankml.bench.records import CEILING, DECODE, PREFILL, RunRecord
from bankml.report.bars import Bar, bar_plot, name_line, unnamed_rows
from bankml.report.canvas import GGML_COLOUR, Plot, canvas, colours_of, note_of
from bankml.report.document import Block, Heading, Paragraph
from bankml.report.tables import THREADS_COLUMN, extent, kernels_run, results, results_table, time_text
from bankml.report.wording import counted, ratio_cell, with_ratio


def table(record: RunRecord) -> pd.DataFrame:
    """Each contender's decode and prefill, against ggml's in the same rounds."""
    return results(record, [*record.section(DECODE), *record.section(PREFILL)], CEILING)


def blocks(record: RunRecord, rows: pd.DataFrame) -> Iterator[Block]:
    yield Heading("Matmuls alone")
    for section in DECODE, PREFILL:
        if not (own := rows[rows["section"] == section]).empty:
            tokens = counted(own["tokens"].iloc[0], "token")
            yield Paragraph(f"{section.capitalize()}: {tokens} through {extent(record, own)}.")
            yield results_table(own, THREADS_COLUMN, record.section(section)[0].in_cache)
    if record.model.has_experts:
        yield Paragraph(
            "Here every token goes to the same experts, as many as one token uses, and ggml runs mul_mat_id. "
            "A router spreads a prompt over more, so only a far longer one gives each this many tokens."
        )
    yield kernels_run(rows)


def draw(record: RunRecord, rows: pd.DataFrame) -> Plot | None:
    colours, panels = colours_of(record), dict[str, list[Bar]]()
    for row in rows[rows["section"] == DECODE].to_dict("records"):
        floor_ms = np.nan if record.section(DECODE)[0].in_cache else row["ms"] * row["share_of_floor"]
        text, colour = with_ratio(f"{time_text(row)} ms", row), colours[row["contender"]]
        bar = Bar(row["contender"], row["ms"], text, colour, limit=floor_ms)
        panels.setdefault(counted(row["threads"], "thread"), []).append(bar)
    if not panels:
        return None
    return bar_plot("Time for one token's matmuls", note_of(record), panels, "ms (shorter is better)")


def draw_speedup(record: RunRecord, rows: pd.DataFrame) -> Plot | None:
    if rows["speedup"].isna().all():
        return None
    results = rows.dropna(subset="speedup").to_dict("records")
    plot, axes = canvas(record, "Matmuls against ggml, with 95% intervals", 0.5 + 0.36 * len(results))
    colours = colours_of(record)
    for place, row in enumerate(results):
        colour = colours[row["contender"]]
        axes.plot([row["speedup_low"], row["speedup_high"]], [place, place], color=colour, linewidth=2.5)
        axes.plot(row["speedup"], place, "o", color=colour)
        axes.plot(1, place, "|", color=GGML_COLOUR, markersize=11, markeredgewidth=2.5, zorder=1)
        name = f"{row['section']}, {counted(row['threads'], 'thread')}, {row['contender']}"
        name_line(axes, place, name, ratio_cell(row) or "")
    unnamed_rows(axes, len(results))
    axes.set_xlabel("times ggml's speed (the mark at 1 is ggml)")
    axes.set_xlim(0, 1.05 * max(1, rows[["speedup", "speedup_high"]].max().max()))
    return plot
