"""Tidy tables of the races that run the whole model. Times are medians."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bankml.bench.records import (
    DEPTH,
    END_TO_END_DECODE,
    END_TO_END_PREFILL,
    GGML,
    OURS,
    PEER,
    TOKEN,
    Entry,
    Race,
    RunRecord,
)
from bankml.bench.statistics import Ratio, p95, paired_ratio
from bankml.bench.validity import uncompared
from bankml.report import rates
from bankml.report.budget import REMAINDER
from bankml.report.tables import agreement_columns, kernel_names, ratio_columns


def end_to_end(record: RunRecord) -> pd.DataFrame:
    """Tokens a second. `speedup` is over llama.cpp, and `lead` is the first contender's over a peer."""
    races = record.section(END_TO_END_PREFILL, END_TO_END_DECODE)
    rows = [
        _speed(record, race, entry)
        | ratio_columns("lead", _lead(record, race, entry))
        | agreement_columns(entry.agreement)
        for race in races
        for entry in race.with_role(OURS, GGML, PEER)
    ]
    return pd.DataFrame(rows).astype({"exact_rows": "Int64", "compared_rows": "Int64"} if rows else {})


def depth(record: RunRecord) -> pd.DataFrame:
    races = record.section(DEPTH)
    return pd.DataFrame(_speed(record, race, entry) for race in races for entry in race.with_role(OURS, GGML))


def token(record: RunRecord) -> pd.DataFrame:
    """Each part's median. The remainder is what separates their sum from the median token."""
    budgets = [
        _budget(record, race, entry) for race in record.section(TOKEN) for entry in race.with_role(OURS)
    ]
    return pd.concat(budgets, ignore_index=True) if budgets else pd.DataFrame()


def _speed(record: RunRecord, race: Race, entry: Entry) -> dict[str, Any]:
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
        "logits_compared": _compared(record, entry),
    }


def _compared(record: RunRecord, entry: Entry) -> bool:
    return entry.role != PEER and entry.label not in uncompared(record)


def _lead(record: RunRecord, race: Race, peer: Entry) -> Ratio | None:
    if peer.role != PEER or rates.on_software(record, race.entries[0]):
        return None
    return paired_ratio(peer.pass_ns, race.entries[0].pass_ns[: len(peer.pass_ns)])


def _budget(record: RunRecord, race: Race, entry: Entry) -> pd.DataFrame:
    floor, token_ms = rates.best_floor(record, race), np.median(entry.pass_ns) / 1e6
    assert floor is not None  # a token's race always has one
    rows = [(p.group, p.name, p.kernel, p.calls, p.nbytes, np.median(p.ns) / 1e6) for p in entry.parts]
    remainder = REMAINDER, REMAINDER, None, 0, 0, token_ms - sum(row[-1] for row in rows)
    frame = pd.DataFrame([*rows, remainder], columns=["group", "part", "kernel", "calls", "bytes", "ms"])
    frame.insert(0, "threads", race.threads)
    frame.insert(1, "depth", race.depth)
    frame.insert(2, "contender", entry.label)
    read, ms = frame["bytes"].where(frame["bytes"] > 0), frame["ms"].where(frame["ms"] > 0)
    floor_ms = 1e3 * rates.median_seconds(record, race, floor) * read / race.nbytes
    if entry.gpu_shares:
        kinds = [record.model.matmuls[index].kind.rpartition(".")[2] for index in race.matmuls]
        by_kind = pd.Series(1e3 * rates.matmul_floors(record, race, entry)).groupby(kinds).sum(min_count=1)
        floor_ms = floor_ms.where(frame["group"] != "matmuls", frame["part"].map(by_kind))
    return frame.assign(
        share_of_token=frame["ms"] / token_ms,
        gb_per_s=read / ms / 1e6,
        floor_ms=floor_ms,
        share_of_floor=floor_ms / ms,
        logits_compared=_compared(record, entry),
    )
