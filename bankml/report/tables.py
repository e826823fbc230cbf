"""Tidy tables from a run's record. Times are medians, and GB/s counts the weights' bytes in the file."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import Any

import numpy as np
import pandas as pd

from bankml.bench import records
from bankml.bench.records import DECODE, FLOOR, GGML, HISTORICAL, OURS, Agreement, Entry, Race, RunRecord
from bankml.bench.statistics import Ratio, p95
from bankml.report import rates

_COUNTS = {"exact_rows": "Int64", "compared_rows": "Int64"}


def floor(record: RunRecord) -> pd.DataFrame:
    """The best read found at each thread count, and the shortest token that it allows."""
    patterns = read_patterns(record)
    if patterns.empty:
        return patterns
    best = patterns.loc[patterns.groupby("threads")["gb_per_s"].idxmax()]
    token_ms = token_bytes(record) / best["gb_per_s"] / 1e6
    return best.assign(token_ms=token_ms, tokens_per_s=1e3 / token_ms).reset_index(drop=True)


def token_bytes(record: RunRecord) -> int:
    """Of weights."""
    return sum(matmul.nbytes for matmul in record.model.matmuls)


def read_patterns(record: RunRecord) -> pd.DataFrame:
    """From the race of all matmuls, or else from the first other race on those threads with a floor."""
    races: dict[int, Race] = {}
    for race in (*record.section(DECODE), *record.races):
        if race.with_role(FLOOR):
            races.setdefault(race.threads, race)
    return pd.DataFrame(
        {
            "threads": race.threads,
            "pattern": entry.label,
            "bytes_read": entry.bytes_read,
            "gb_per_s": entry.bytes_read / np.median(entry.pass_ns),
        }
        for _, race in sorted(races.items())
        for entry in race.with_role(FLOOR)
    )


def ab(record: RunRecord) -> pd.DataFrame:
    """Each contender's decode and prefill, against ggml's in the same rounds."""
    return _results(record, [*record.section(DECODE), *record.section(records.PREFILL)], records.CEILING)


def ladder(record: RunRecord) -> pd.DataFrame:
    return _results(record, record.section(records.LADDER), records.LADDER_CEILING)


def ceiling(record: RunRecord) -> pd.DataFrame:
    """Each kernel on weights that stay in cache: its speed if memory cost nothing."""
    return pd.DataFrame(
        {
            "threads": race.threads,
            "contender": entry.label,
            "format": format,
            "kernel": kernel,
            "bytes": race.nbytes,
            "gb_per_s": rates.ceiling_rate(record, race, entry) / 1e9,
            "ns_per_block": race.nbytes / race.blocks / rates.ceiling_rate(record, race, entry) * 1e9,
        }
        for race in record.section(records.CEILING)
        for entry in race.entries
        for format, kernel in entry.kernels.items()
    )


def bits(record: RunRecord) -> pd.DataFrame:
    """Agreement with ggml's outputs, for each format."""
    groups = defaultdict(list)
    # Wrong contenders are here too: this is the evidence against them.
    for race in (race for name in (DECODE, records.PREFILL) for race in record.races if race.section == name):
        for entry in race.entries:
            for index, agreement in zip(race.matmuls, entry.agreement, strict=False):
                format = record.model.matmuls[index].format
                groups[race.section, race.threads, entry.label, format, entry.kernels[format]].append(
                    agreement
                )
    names = "section", "threads", "contender", "format", "kernel"
    return pd.DataFrame(
        dict(zip(names, key, strict=True)) | agreement_columns(each) for key, each in groups.items()
    )


def checks(record: RunRecord) -> pd.DataFrame:
    return pd.DataFrame(
        asdict(check) | {"failures": "; ".join(check.failures), "contenders": ", ".join(check.contenders)}
        for check in record.checks
    )


def left_out(record: RunRecord) -> pd.DataFrame:
    rows = [(tensor.name, tensor.nbytes, tensor.reason) for tensor in record.model.left_out]
    return pd.DataFrame(rows, columns=["tensor", "bytes", "reason"])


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


def _results(record: RunRecord, races: list[Race], ceiling_section: str) -> pd.DataFrame:
    ceilings = rates.ceilings(record, ceiling_section)
    rows = [
        _timing(record, race, entry)
        | _limits(record, race, entry, ceilings)
        | agreement_columns(entry.agreement)
        for race in races
        for entry in race.with_role(OURS, HISTORICAL, GGML)
    ]
    return pd.DataFrame(rows).astype(_COUNTS) if rows else pd.DataFrame()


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
    seconds, floor_seconds = (
        rates.median_seconds(record, race, entry),
        rates.floor_seconds(record, race, entry),
    )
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
