"""The section on a prompt and the decoding after it. Its sentences are about the largest thread count."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from bankml.bench.records import (
    END_TO_END_DECODE,
    END_TO_END_PREFILL,
    GGML,
    OURS,
    PEER,
    Entry,
    Race,
    RunRecord,
)
from bankml.bench.statistics import Ratio, paired_ratio
from bankml.report import rates
from bankml.report.canvas import FLOOR_COLOUR, INK, Plot, canvas, colours_of, label, legend, name_rows, style
from bankml.report.document import Block, Heading, Paragraph
from bankml.report.frames import figures
from bankml.report.speeds import DEPTH_COLUMN, beside_llama, last_race, rate_of, speed_row, speed_table
from bankml.report.tables import COUNT_TYPES, THREADS_COLUMN, agreement_columns, ratio_columns
from bankml.report.wording import against, counted, times, unverified


def table(record: RunRecord) -> pd.DataFrame:
    """Tokens a second. `speedup` is over llama.cpp, and `lead` is the first contender's over a peer."""
    races = record.section(END_TO_END_PREFILL, END_TO_END_DECODE)
    rows = [
        speed_row(record, race, entry)
        | ratio_columns("lead", _lead(record, race, entry))
        | agreement_columns(entry.agreement)
        for race in races
        for entry in race.with_role(OURS, GGML, PEER)
    ]
    return pd.DataFrame(rows).astype(COUNT_TYPES if rows else {})


def _lead(record: RunRecord, race: Race, peer: Entry) -> Ratio | None:
    if peer.role != PEER or rates.on_software(record, race.entries[0]):
        return None
    return paired_ratio(peer.pass_ns, race.entries[0].pass_ns[: len(peer.pass_ns)])


def blocks(record: RunRecord, rows: pd.DataFrame) -> Iterator[Block]:
    yield Heading("End to end")
    if not (decode := rows[rows["section"] == END_TO_END_DECODE]).empty:
        tokens, depth = decode["tokens"].iloc[0], decode["depth"].iloc[0]
        yield Paragraph(f"Decoding {counted(tokens, 'token')}, one at a time, after a prompt of {depth:,}.")
        yield speed_table(decode, THREADS_COLUMN | (DEPTH_COLUMN if decode["depth"].nunique() > 1 else {}))
    if not (prefill := rows[rows["section"] == END_TO_END_PREFILL]).empty:
        yield Paragraph(f"Reading a prompt of {counted(prefill['tokens'].iloc[0], 'token')}.")
        yield speed_table(prefill, THREADS_COLUMN)
    kernels = dict(zip(rows["contender"], rows["kernels"], strict=True))
    yield Paragraph(
        " ".join(f"{contender} ran: {names}." for contender, names in kernels.items()) + unverified(record)
    )


def draw(record: RunRecord, rows: pd.DataFrame) -> Plot:
    races = [rows[rows["section"] == section] for section in (END_TO_END_DECODE, END_TO_END_PREFILL)]
    races = [own for own in races if not own.empty]
    height = 1.9 + 0.36 * max(map(len, races))
    plot, first = canvas(record, "Tokens a second, end to end", height, len(races), whole_model=True)
    for place, own in enumerate(races):
        _speed_bars(style(plot.add_subplot(1, len(races), place + 1)) if place else first, own, record)
    handles = [Line2D([], [], color=INK), Line2D([], [], color=FLOOR_COLOUR, linestyle="--")]
    legend(plot, handles, ["95% interval, from 5 rounds", "memory floor"])
    return plot


def _speed_bars(axes: Axes, rows: pd.DataFrame, record: RunRecord) -> None:
    colours, places, first = colours_of(record), np.arange(len(rows)), rows.iloc[0]
    axes.barh(places, rows["tokens_per_s"], 0.7, color=[colours[name] for name in rows["contender"]])
    axes.hlines(places, rows["tokens_per_s_low"], rows["tokens_per_s_high"], color=INK)
    floors = rows["floor_tokens_per_s"]
    axes.vlines(floors, places - 0.5, places + 0.5, color=FLOOR_COLOUR, linestyle="--", zorder=1)
    names, ends = [], rows[["tokens_per_s", "tokens_per_s_high"]].max(axis=1)
    backing = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    for place, row in enumerate(rows.to_dict("records")):
        text = figures(row["tokens_per_s"]) + (
            "" if pd.isna(row["speedup"]) else f", {times(row['speedup'])}"
        )
        where = ends.iloc[place], place
        axes.annotate(text, where, (5, 0), textcoords="offset points", va="center", bbox=backing)
        threads = f", {counted(row['threads'], 'thread')}" * (rows["threads"].nunique() > 1)
        own_depth = f", depth {row['depth']:,}" if row["depth"] != first["depth"] else ""
        names.append(label(row["contender"], 20) + threads + own_depth)
    prefill = first["section"] == END_TO_END_PREFILL
    work = f"prompt of {first['tokens']:,}" if prefill else f"decode after {first['depth']:,} tokens"
    threads = f", on {counted(first['threads'], 'thread')}" * (rows["threads"].nunique() == 1)
    name_rows(axes, places, names, work + threads)
    axes.set_xlim(0, np.nanmax([1.42 * ends.max(), 1.05 * floors.max()]))


def paragraphs(record: RunRecord) -> list[str]:
    speeds = table(record)
    return [] if speeds.empty else [" ".join(_headline(record, speeds)), " ".join(_other_contenders(speeds))]


def _headline(record: RunRecord, speeds: pd.DataFrame) -> Iterator[str]:
    model = "this synthetic model" if record.model.synthetic else "this model"
    if decode := last_race(speeds, END_TO_END_DECODE):
        ours = decode[0]
        yield (
            f"On {counted(ours['threads'], 'thread')}, bankml's {ours['contender']} kernels decode {model} "
            f"at {rate_of(ours)} tokens a second after a prompt of {ours['depth']:,}"
            + beside_llama(decode, speeds)
        )
        if not record.section(END_TO_END_DECODE)[-1].in_cache:
            that = "That" if speeds["threads"].nunique() == 1 else f"Their {rate_of(ours)}"
            yield (
                f"{that} is {ours['share_of_floor']:.0%} of the {figures(ours['floor_tokens_per_s'])} tokens "
                "a second that memory allows."
            )
    if prefill := last_race(speeds, END_TO_END_PREFILL):
        threads = prefill[0]["threads"]
        same = decode and decode[0]["threads"] == threads and speeds["threads"].nunique() == 1
        where = "" if same else f" on {counted(threads, 'thread')}"
        beside = beside_llama(prefill, speeds)
        yield f"They read the prompt{where} at {rate_of(prefill[0])} tokens a second{beside}"


def _other_contenders(speeds: pd.DataFrame) -> Iterator[str]:
    for section, verb in (END_TO_END_DECODE, "Decoding"), (END_TO_END_PREFILL, "On the prompt"):
        rows = last_race(speeds, section)
        llama = next((row["contender"] for row in rows if row["role"] == GGML), None)
        for row in rows[1:]:
            if row["role"] == OURS:
                ratio = f", {against(row, llama)}" if llama else ""
                yield f"{verb}, the {row['contender']} kernels reach {rate_of(row)}{ratio}."
            elif row["role"] == PEER:
                differs = (
                    "" if row["depth"] == rows[0]["depth"] else " from an empty cache, which is less work"
                )
                yield (
                    f"{verb}, {row['contender']} reaches {rate_of(row)}{differs}; the {rows[0]['contender']} "
                    f"kernels are {against(row, row['contender'], 'lead')}."
                )
