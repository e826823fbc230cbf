"""The report's sections on the whole model."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from bankml.bench.records import END_TO_END_DECODE, END_TO_END_PREFILL, PEER, WHOLE_MODEL, RunRecord
from bankml.report import whole_tables
from bankml.report.document import Block, Folded, Heading, Paragraph, Table
from bankml.report.frames import figures, table_of
from bankml.report.wording import Row, counted, ratio_cell, unverified

_SPEED = {
    "contender": ("Contender", "text"),
    "rate": ("Tokens a second (95% interval)", "aligned"),
    "share_of_floor": ("Of floor", "{:.0%}"),
    "against": ("Against llama.cpp (95% interval)", "aligned"),
    "ahead": ("First contender against it", "aligned"),
    "rounds": ("Rounds", "{}"),
}
_DEPTH = {"depth": ("Depth", "{:,}")}
_PARTS = {
    "part": ("Part", "text"),
    "kernel": ("Kernel", "text"),
    "calls": ("Calls", "{:,.0f}"),
    "ms": ("ms", "{:,.3f}"),
    "share_of_token": ("Of token", "{:.1%}"),
    "mb": ("MB", "figures"),
    "gb_per_s": ("GB/s", "figures"),
    "share_of_floor": ("Of floor", "{:.0%}"),
}
_SYNTHETIC_CACHE = "The KV cache was filled with random numbers, not by a prompt."


def method(record: RunRecord) -> Iterator[str]:
    races = record.section(*WHOLE_MODEL)
    if races:
        yield (
            "On the whole model, every side is warmed up, takes the same seeded random tokens and returns "
            "the last one's logits. No side samples, except in the token's budget. Decoding's floor is the "
            "time to read the weights and the KV cache."
        )
        yield (
            "llama.cpp runs in this process at its defaults, so it reads the mapped file or its own repacked "
            "copy on whatever pages the system gives. bankml asks for huge pages, which is part of any lead."
        )
    if any(race.with_role(PEER) for race in races):
        yield (
            "A peer is launched afresh beside each round, for as many rounds as time allows, and is timed by "
            "its own clock. Its outputs and its build's instruction sets are not checked."
        )


def end_to_end(record: RunRecord) -> Iterator[Block]:
    rows = whole_tables.end_to_end(record)
    if rows.empty:
        return
    yield Heading("End to end")
    threads = {"threads": ("Threads", "{}")}
    if not (decode := rows[rows["section"] == END_TO_END_DECODE]).empty:
        tokens, depth = decode["tokens"].iloc[0], decode["depth"].iloc[0]
        yield Paragraph(f"Decoding {counted(tokens, 'token')}, one at a time, after a prompt of {depth:,}.")
        yield _speeds(decode, threads | (_DEPTH if decode["depth"].nunique() > 1 else {}))
    if not (prefill := rows[rows["section"] == END_TO_END_PREFILL]).empty:
        yield Paragraph(f"Reading a prompt of {counted(prefill['tokens'].iloc[0], 'token')}.")
        yield _speeds(prefill, threads)
    kernels = dict(zip(rows["contender"], rows["kernels"], strict=True))
    yield Paragraph(
        " ".join(f"{contender} ran: {names}." for contender, names in kernels.items()) + unverified(record)
    )


def depth(record: RunRecord) -> Iterator[Block]:
    rows = whole_tables.depth(record)
    if rows.empty:
        return
    tokens = counted(rows["tokens"].iloc[0], "token")
    filled = f" {_SYNTHETIC_CACHE}" * bool(rows["synthetic_cache"].any())
    yield Heading("Depth")
    for _, own in rows.groupby("threads"):
        threads = counted(own["threads"].iloc[0], "thread")
        yield Paragraph(f"Decoding {tokens} at each depth, on {threads}.{filled}{unverified(record)}")
        yield _speeds(own, _DEPTH)


def token(record: RunRecord) -> Iterator[Block]:
    rows = whole_tables.token(record)
    if rows.empty:
        return
    yield Heading("Whole-token budget")
    yield Paragraph(
        "From a token's id to the next one's. Each part is its median, and the remainder brings their sum to "
        f"the median token, so noise can make it negative. {_SYNTHETIC_CACHE}{unverified(record)}"
    )
    folded = []
    for _, own in rows.groupby(["threads", "depth", "contender"], sort=False):
        first = own.iloc[0]
        title = f"{first['contender']}, {counted(first['threads'], 'thread')}, depth {first['depth']:,}"
        if first["contender"] == rows["contender"].iloc[0] and first["threads"] == rows["threads"].max():
            yield from (Heading(title, 3), _parts(own))
        else:
            folded.append(Folded(title, [_parts(own)]))
    yield from folded


def _speeds(rows: pd.DataFrame, keys: dict[str, tuple[str, str]]) -> Table:
    texts = pd.DataFrame(map(_speed_texts, rows.to_dict("records")), rows.index)
    return table_of(rows.join(texts), keys | _SPEED)


def _speed_texts(row: Row) -> dict[str, Any]:
    rate, low, high = (row[f"tokens_per_s{end}"] for end in ("", "_low", "_high"))
    return {
        "rate": figures(rate) + ("" if pd.isna(low) else f" ({figures(low)} to {figures(high)})"),
        "against": ratio_cell(row),
        "ahead": ratio_cell(row, "lead") if "lead" in row else None,
    }


def _parts(rows: pd.DataFrame) -> Table:
    sums = rows[["bytes", "ms", "share_of_token", "floor_ms"]].sum()
    rates = {"gb_per_s": sums["bytes"] / sums["ms"] / 1e6, "share_of_floor": sums["floor_ms"] / sums["ms"]}
    rows = pd.concat([rows, pd.DataFrame([{"part": "total", **sums, **rates}])], ignore_index=True)
    mb, calls = rows["bytes"].where(rows["bytes"] > 0) / 1e6, rows["calls"].where(rows["calls"] > 0)
    return table_of(rows.assign(mb=mb, calls=calls), _PARTS)
