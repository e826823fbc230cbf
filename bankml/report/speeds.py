"""What the sections on a whole model's tokens a second share: rows, their table and their bars."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bankml.bench.records import GGML, OURS, PEER, Entry, Race, RunRecord
from bankml.bench.statistics import p95, paired_ratio
from bankml.bench.validity import uncompared
from bankml.report import rates, ratios, tables
from bankml.report.bars import Bar
from bankml.report.canvas import colours_of
from bankml.report.document import Table
from bankml.report.frames import Headers, figures
from bankml.report.ratios import ratio_columns
from bankml.report.tables import CONTENDER_COLUMN, LIMIT_COLUMNS, kernel_names
from bankml.report.wording import ratio_cell, with_interval, with_ratio

DEPTH_COLUMN: Headers = {"depth": ("Depth", "{:,}")}
SYNTHETIC_CACHE = "The KV cache was filled with random numbers, not by a prompt."


def speed_row(record: RunRecord, race: Race, entry: Entry) -> dict[str, Any]:
    seconds = rates.pass_seconds(record, race, entry)
    speed = paired_ratio(race.tokens, seconds)
    floor_seconds = rates.floor_seconds(record, race, entry) if entry.depth is None else np.nan
    roof_seconds = rates.roof_seconds(record, race, entry)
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
        "roof_tokens_per_s": race.tokens / roof_seconds,
        "share_of_roof": roof_seconds / np.median(seconds),
        **ratios.columns(record, race, entry),
        "logits_compared": logits_compared(record, entry),
    }


def logits_compared(record: RunRecord, entry: Entry) -> bool:
    return entry.role != PEER and entry.label not in uncompared(record)


def named(rows: pd.DataFrame) -> pd.DataFrame:
    """A peer that could not start at the race's depth did less work, and its name says so."""
    short = (rows["role"] == PEER) & (rows["depth"] != rows["depth"].iloc[0])
    return rows.assign(contender=rows["contender"].where(~short, rows["contender"] + ", from an empty cache"))


def comparison_headers(rows: pd.DataFrame) -> Headers:
    baseline = next(iter(rows.loc[rows["role"] == GGML, "contender"]), "")
    lead = {"lead": (f"{rows['contender'].iloc[0]} against it (95%)", partial(ratio_cell, ratio="lead"))}
    return tables.ratio_headers(rows, baseline) | lead | LIMIT_COLUMNS


def speed_table(rows: pd.DataFrame, keys: Headers, in_cache: bool) -> Table:
    rate = {"rate": ("Tokens/s (95%)", partial(with_interval, name="tokens_per_s", style="figures"))}
    columns = keys | CONTENDER_COLUMN | rate | comparison_headers(rows)
    return tables.shown(rows, columns | {"rounds": ("Rounds", "{}")}, in_cache)


def speed_bars(record: RunRecord, rows: pd.DataFrame, in_cache: bool) -> list[Bar]:
    """Of one race."""
    colours = colours_of(record)
    return [
        Bar(
            name,
            row["tokens_per_s"],
            with_ratio(figures(row["tokens_per_s"]), row),
            colours[row["contender"]],
            row["tokens_per_s_low"],
            row["tokens_per_s_high"],
            np.fmin(np.nan if in_cache else row["floor_tokens_per_s"], row["roof_tokens_per_s"]),
        )
        for name, row in zip(named(rows)["contender"], rows.to_dict("records"), strict=True)
    ]
