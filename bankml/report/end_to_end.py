"""The section on a prompt and the decoding after it."""

from collections.abc import Iterator

import pandas as pd

from bankml.bench.records import END_TO_END_DECODE, END_TO_END_PREFILL, GGML, OURS, PEER, RunRecord
from bankml.report import ratios
from bankml.report.bars import bar_plot
from bankml.report.canvas import Plot, note_of
from bankml.report.document import Block, Heading, Paragraph
from bankml.report.speeds import named, speed_bars, speed_row, speed_table
from bankml.report.tables import COUNT_TYPES, THREADS_COLUMN, agreement_columns, kernels_run
from bankml.report.wording import counted, unverified


def table(record: RunRecord) -> pd.DataFrame:
    """Tokens a second. `speedup` is over llama.cpp, and `lead` is the first contender's over a peer."""
    races = record.section(END_TO_END_PREFILL, END_TO_END_DECODE)
    rows = [
        speed_row(record, race, entry)
        | ratios.ratio_columns(
            "lead", ratios.between(record, race, race.entries[0], entry) if entry.role == PEER else None
        )
        | agreement_columns(entry.agreement)
        for race in races
        for entry in race.with_role(OURS, GGML, PEER)
    ]
    return pd.DataFrame(rows).astype(COUNT_TYPES if rows else {})


def blocks(record: RunRecord, rows: pd.DataFrame) -> Iterator[Block]:
    yield Heading("End to end")
    for section in END_TO_END_DECODE, END_TO_END_PREFILL:
        if races := record.section(section):
            race, own = races[0], named(rows[rows["section"] == section])
            tokens, after = counted(race.tokens, "token"), f"after a prompt of {race.depth:,}"
            work = f"Decode of {tokens} {after}." if section == END_TO_END_DECODE else f"Prefill of {tokens}."
            yield Paragraph(work + unverified(record))
            yield speed_table(own, THREADS_COLUMN, race.in_cache)
    yield kernels_run(rows)


def draw(record: RunRecord, rows: pd.DataFrame) -> Plot:
    """On the most threads."""
    panels, limits = {}, []
    for section in END_TO_END_DECODE, END_TO_END_PREFILL:
        if race := max(record.section(section), key=lambda race: race.threads, default=None):
            own = rows[(rows["section"] == section) & (rows["threads"] == race.threads)]
            decode = section == END_TO_END_DECODE
            work = f"Decode at depth {race.depth:,}" if decode else f"Prefill of {race.tokens:,}"
            panels[f"{work}, {counted(race.threads, 'thread')}"] = bars = speed_bars(
                record, own, race.in_cache
            )
            limits += ["memory floor" if decode else "int8 roof"] * any(pd.notna(bar.limit) for bar in bars)
    return bar_plot(
        "End to end", note_of(record, whole_model=True), panels, "tokens/s", ", then ".join(limits)
    )
