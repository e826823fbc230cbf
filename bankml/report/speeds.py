"""What the sections on a whole model's tokens a second share: rows, their table and their words."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bankml.bench.records import GGML, OURS, PEER, WHOLE_MODEL, Entry, Race, RunRecord
from bankml.bench.statistics import p95, paired_ratio
from bankml.bench.validity import uncompared
from bankml.report import rates
from bankml.report.document import Table
from bankml.report.frames import figures, table_of
from bankml.report.tables import kernel_names, ratio_columns
from bankml.report.wording import Row, against, best_baseline, ratio_cell

_SPEED = {
    "contender": ("Contender", "text"),
    "rate": ("Tokens a second (95% interval)", "aligned"),
    "share_of_floor": ("Of floor", "{:.0%}"),
    "against": ("Against llama.cpp (95% interval)", "aligned"),
    "ahead": ("First contender against it", "aligned"),
    "rounds": ("Rounds", "{}"),
}
DEPTH_COLUMN = {"depth": ("Depth", "{:,}")}
SYNTHETIC_CACHE = "The KV cache was filled with random numbers, not by a prompt."


def speed_row(record: RunRecord, race: Race, entry: Entry) -> dict[str, Any]:
    seconds, ratio = rates.pass_seconds(record, race, entry), rates.against_ggml(record, race, entry)
    speed = paired_ratio(race.tokens, seconds)
    floor_seconds = rates.floor_seconds(record, race, entry) if entry.depth is None else np.nan
    return {
        "section": race.section,
        "threads": race.threads,
        "depth": race.depth if entry.depth is None else entry.depth,
        "tokens": race.tokens,
        "contender": entry.label,
        "role": entry.role,
        "kernels": kernel_names(entry) if entry.role == OURS else ", ".join(entry.kernels.values()),
        "synthetic_cache": race.synthetic_cache,
        "rounds": len(seconds),
        "ms": 1e3 * np.median(seconds),
        "p95_ms": 1e3 * p95(seconds),
        **ratio_columns("tokens_per_s", replace(speed, median=race.tokens / np.median(seconds))),
        "floor_tokens_per_s": race.tokens / floor_seconds,
        "share_of_floor": floor_seconds / np.median(seconds),
        **ratio_columns("speedup", ratio),
        "verdict": ratio.verdict if ratio else None,
        "logits_compared": logits_compared(record, entry),
    }


def logits_compared(record: RunRecord, entry: Entry) -> bool:
    return entry.role != PEER and entry.label not in uncompared(record)


def speed_table(rows: pd.DataFrame, keys: dict[str, tuple[str, str]]) -> Table:
    texts = pd.DataFrame(map(_speed_texts, rows.to_dict("records")), rows.index)
    return table_of(rows.join(texts), keys | _SPEED)


def _speed_texts(row: Row) -> dict[str, Any]:
    rate, low, high = (row[f"tokens_per_s{end}"] for end in ("", "_low", "_high"))
    return {
        "rate": figures(rate) + ("" if pd.isna(low) else f" ({figures(low)} to {figures(high)})"),
        "against": ratio_cell(row),
        "ahead": ratio_cell(row, "lead") if "lead" in row else None,
    }


def last_race(rows: pd.DataFrame, section: str) -> list[Row]:
    own = rows[rows["section"] == section]
    return own[own["threads"] == own["threads"].max()].to_dict("records")


def rate_of(row: Row) -> str:
    return figures(row["tokens_per_s"])


def beside_llama(rows: list[Row], table: pd.DataFrame) -> str:
    llama = next((row for row in rows if row["role"] == GGML), None)
    if llama is None:
        return "."
    same_work = table[(table["section"] == llama["section"]) & (table["depth"] == llama["depth"])]
    text = f", and {llama['contender']} {rate_of(llama)}: {against(rows[0], llama['contender'])}."
    return text + best_baseline(same_work, rows[0])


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
