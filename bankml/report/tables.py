"""Rows and columns that several sections share. Times are medians, and GB/s counts the file's bytes."""

from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import Any

import numpy as np
import pandas as pd

from bankml.bench import records
from bankml.bench.records import GGML, HISTORICAL, OURS, Agreement, Entry, Race, RunRecord
from bankml.bench.statistics import Ratio, p95
from bankml.report import rates
from bankml.report.document import Table
from bankml.report.frames import figures, table_of
from bankml.report.rates import COMPUTE_BOUND, MEMORY_BOUND
from bankml.report.wording import Row, counted, ratio_cell, size

THREADS_COLUMN = {"threads": ("Threads", "{}")}
RESULT_COLUMNS = {
    "contender": ("Contender", "text"),
    "time": ("Median ms", "aligned"),
    "p95_ms": ("p95 ms", "figures"),
    "gb_per_s": ("GB/s", "figures"),
    "ns_per_block": ("ns a block", "figures"),
    "share_of_floor": ("Of floor", "{:.0%}"),
    "in_cache_gb_per_s": ("In cache, GB/s", "figures"),
    "bound": ("Bound by", "text"),
    "against": ("Against ggml (95% interval)", "aligned"),
    "exact": ("Bit-exact rows", "aligned"),
}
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


def kernel_names(entry: Entry) -> str:
    return ", ".join(f"{format} {kernel}" for format, kernel in entry.kernels.items())


def ratio_columns(name: str, ratio: Ratio | None) -> dict[str, float]:
    ratio = ratio or Ratio(np.nan, np.nan, np.nan)
    return {name: ratio.median, f"{name}_low": ratio.low, f"{name}_high": ratio.high}


def results(record: RunRecord, races: list[Race], ceiling_section: str) -> pd.DataFrame:
    ceilings = rates.ceilings(record, ceiling_section)
    rows = [
        _timing(record, race, entry)
        | _limits(record, race, entry, ceilings)
        | agreement_columns(entry.agreement)
        for race in races
        for entry in race.with_role(OURS, HISTORICAL, GGML)
    ]
    return pd.DataFrame(rows).astype(COUNT_TYPES) if rows else pd.DataFrame()


def _timing(record: RunRecord, race: Race, entry: Entry) -> dict[str, Any]:
    seconds, ratio = rates.median_seconds(record, race, entry), rates.against_ggml(record, race, entry)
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
        **ratio_columns("speedup", ratio),
        "verdict": ratio.verdict if ratio else None,
    }


def _limits(
    record: RunRecord, race: Race, entry: Entry, ceilings: dict[tuple[int, str, str], float]
) -> dict[str, Any]:
    if rates.best_floor(record, race) is None:
        return {"share_of_floor": np.nan, "in_cache_gb_per_s": np.nan, "bound": None, "beats_floor": False}
    seconds = rates.median_seconds(record, race, entry)
    floor_seconds = rates.floor_seconds(record, race, entry)
    matmuls = (record.model.matmuls[index] for index in race.matmuls)
    in_cache_seconds = sum(
        m.nbytes / ceilings.get((race.threads, entry.label, m.format), np.nan) for m in matmuls
    )
    return {
        "share_of_floor": floor_seconds / seconds,
        "in_cache_gb_per_s": race.nbytes / in_cache_seconds / 1e9,
        "bound": rates.bound(seconds, floor_seconds, in_cache_seconds, race.in_cache),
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


def results_table(rows: pd.DataFrame, columns: dict[str, tuple[str, str]]) -> Table:
    texts = pd.DataFrame(map(_result_texts, rows.to_dict("records")), rows.index)
    return table_of(rows.join(texts).assign(bound=bound_by(rows)), columns)


def _result_texts(row: Row) -> dict[str, str | None]:
    texts = {"time": f"{'about ' * row['estimated']}{figures(row['ms'])}", "against": ratio_cell(row)}
    if pd.notna(row["exact_rows"]):
        texts["exact"] = f"{row['exact_rows']:,} of {row['compared_rows']:,}"
    return texts


def bound_by(rows: pd.DataFrame) -> pd.Series:
    return rows["bound"].map({MEMORY_BOUND: "memory", COMPUTE_BOUND: "compute"})


def extent(record: RunRecord, rows: pd.DataFrame) -> str:
    rounds = " or ".join(map(str, sorted(set(rows["rounds"]))))
    count, every = rows["matmuls"].iloc[0], len(record.model.matmuls)
    part = "all" if count == every else f"{count:,} of"
    return (
        f"{part} the model's {counted(every, 'matmul')} ({size(rows['bytes'].iloc[0])}), in {rounds} rounds"
    )
