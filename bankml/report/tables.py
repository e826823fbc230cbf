"""Rows and columns that several sections share. Times are medians, and GB/s counts the file's bytes."""

from collections.abc import Sequence
from dataclasses import asdict, fields
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bankml.bench import records
from bankml.bench.records import GGML, HISTORICAL, OURS, PEER, Agreement, Entry, Race, RunRecord
from bankml.bench.statistics import p95
from bankml.report import rates, ratios
from bankml.report.document import Facts, Table
from bankml.report.frames import Headers, Row, figures, table_of
from bankml.report.wording import counted, ratio_cell, size

THREADS_COLUMN: Headers = {"threads": ("Threads", "{}")}
CONTENDER_COLUMN: Headers = {"contender": ("Contender", "text")}
LIMIT_COLUMNS = {"share_of_floor": ("Of floor", "share"), "share_of_roof": ("Of int8 roof", "share")}
BOUND_COLUMN = {"bound_by": ("Bound by", "text")}
COUNT_TYPES = {"exact_rows": "Int64", "compared_rows": "Int64"}


def token_bytes(record: RunRecord) -> int:
    """Of weights."""
    return sum(matmul.nbytes for matmul in record.model.matmuls)


def conditions(record: RunRecord) -> pd.DataFrame:
    frame = pd.DataFrame(
        {"section": race.section, "threads": race.threads, "depth": race.depth} | asdict(race.conditions)
        for race in record.races
    )
    return frame.astype({field.name: float for field in fields(records.Conditions)})


def samples(record: RunRecord) -> pd.DataFrame:
    """Every timed pass, as the clock gave it, except those of wrong contenders."""
    return pd.DataFrame(
        {
            "race": number,
            "section": race.section,
            "threads": race.threads,
            "depth": race.depth if entry.depth is None else entry.depth,
            "tokens": race.tokens,
            "contender": entry.label,
            "role": entry.role,
            "round": round_,
            "bytes_read": entry.bytes_read,
            "ns": ns,
        }
        for number, race in enumerate(record.rated_races)
        for entry in race.entries
        for round_, ns in enumerate(entry.pass_ns)
    )


def on_most_threads(rows: pd.DataFrame, contender: str | None = None) -> pd.DataFrame:
    """Of one contender, or of all."""
    if rows.empty:
        return rows
    rows = rows[rows["threads"] == rows["threads"].max()]
    return rows if contender is None else rows[rows["contender"] == contender]


def kernel_names(entry: Entry) -> str:
    return ", ".join(f"{format} {kernel}" for format, kernel in entry.kernels.items())


def results(record: RunRecord, races: list[Race], ceiling_section: str) -> pd.DataFrame:
    ceilings = rates.ceilings(record, ceiling_section)
    rows = [
        _timing(record, race, entry)
        | _limits(record, race, entry, ceilings)
        | agreement_columns(entry.agreement)
        for race in races
        for entry in race.with_role(OURS, HISTORICAL, GGML, PEER)
    ]
    return pd.DataFrame(rows).astype(COUNT_TYPES) if rows else pd.DataFrame()


def _timing(record: RunRecord, race: Race, entry: Entry) -> dict[str, Any]:
    seconds = rates.median_seconds(record, race, entry)
    return {
        "section": race.section,
        "threads": race.threads,
        "tokens": race.tokens,
        "contender": entry.label,
        "role": entry.role,
        "kernels": kernel_names(entry),
        "matmuls": len(race.matmuls),
        "bytes": race.nbytes,
        "rounds": len(entry.pass_ns),
        "estimated": bool(entry.timed_rows),
        "ms": 1e3 * seconds,
        "p95_ms": 1e3 * p95(rates.pass_seconds(record, race, entry)),
        "gb_per_s": race.nbytes / seconds / 1e9,
        "ns_per_block": seconds * 1e9 / race.blocks / race.tokens,
        **ratios.columns(record, race, entry),
        "share_of_roof": rates.roof_seconds(record, race, entry) / seconds,
    }


def _limits(
    record: RunRecord, race: Race, entry: Entry, ceilings: dict[tuple[int, str, str], float]
) -> dict[str, Any]:
    if rates.best_floor(record, race) is None:
        unknown = dict.fromkeys(["share_of_floor", "in_cache_gb_per_s", "products_share"], np.nan)
        return unknown | {"bound": None, "bound_by": None, "beats_floor": False}
    seconds = rates.median_seconds(record, race, entry)
    floor_seconds = rates.floor_seconds(record, race, entry)
    matmuls = (record.model.matmuls[index] for index in race.matmuls)
    in_cache_seconds = sum(
        m.nbytes / ceilings.get((race.threads, entry.label, m.format), np.nan) for m in matmuls
    )
    bound = rates.bound(seconds, floor_seconds, in_cache_seconds, race.in_cache)
    roof_seconds = (rates.products(record, race) or np.nan) / rates.best_roof(record, race.threads)
    return {
        "share_of_floor": floor_seconds / seconds,
        "in_cache_gb_per_s": race.nbytes / in_cache_seconds / 1e9,
        "products_share": roof_seconds / in_cache_seconds,
        "bound": bound,
        "bound_by": rates.bound_by(bound, roof_seconds / in_cache_seconds),
        "beats_floor": rates.beats_floor(record, race, entry),
    }


def agreement_columns(each: Sequence[Agreement]) -> dict[str, Any]:
    if not each:
        return {"exact_rows": None, "compared_rows": None, "worst_difference": np.nan}
    return {
        "exact_rows": sum(a.exact_rows for a in each),
        "compared_rows": sum(a.compared_rows for a in each),
        "worst_difference": max(np.inf if a.worst_difference is None else a.worst_difference for a in each),
    }


def shown(rows: pd.DataFrame, columns: Headers, in_cache: bool = False) -> Table:
    """As `table_of`, but without what does not apply.

    Memory's floor does not bind weights that are `in_cache`, and an invalid run does not say what does.
    """
    left_out = ["share_of_floor", "above_floor_ms"] * in_cache + ["bound_by"] * (not rows["valid"].all())
    return table_of(rows.drop(columns=left_out, errors="ignore"), columns)


def against(**rivals: str) -> Headers:
    """For each ratio, whom it is against. Its three columns become one cell."""
    return {name: (f"Against {who} (95%)", partial(ratio_cell, ratio=name)) for name, who in rivals.items()}


def ratio_headers(rows: pd.DataFrame, baseline: str) -> Headers:
    return against(speedup=baseline, over_shipped=" or ".join(rows["shipped"].dropna().unique()))


def time_text(row: Row) -> str:
    return f"{'about ' * row['estimated']}{figures(row['ms'])}"


def exact_text(row: Row) -> str | None:
    return None if pd.isna(row["exact_rows"]) else f"{row['exact_rows']:,.0f} of {row['compared_rows']:,.0f}"


def results_table(rows: pd.DataFrame, keys: Headers, in_cache: bool) -> Table:
    columns = keys | CONTENDER_COLUMN | {"time": ("Median ms", time_text)} | ratio_headers(rows, GGML)
    columns |= LIMIT_COLUMNS | BOUND_COLUMN
    if (rows["tokens"] == 1).all():
        columns |= {"gb_per_s": ("GB/s", "figures"), "in_cache_gb_per_s": ("In cache, GB/s", "figures")}
    return shown(rows, columns | {"exact": ("ggml's bits", exact_text)}, in_cache)


def kernels_run(rows: pd.DataFrame) -> Facts:
    ran = dict(zip(rows["contender"], rows["kernels"], strict=True))
    return Facts([(f"{contender} ran", names) for contender, names in ran.items()])


def extent(record: RunRecord, rows: pd.DataFrame) -> str:
    rounds = " or ".join(map(str, sorted(set(rows["rounds"]))))
    count, every = rows["matmuls"].iloc[0], len(record.model.matmuls)
    part = "all" if count == every else f"{count:,} of"
    return (
        f"{part} the model's {counted(every, 'matmul')} ({size(rows['bytes'].iloc[0])}), in {rounds} rounds"
    )
