"""Where a token's matmul time goes.

Each matmul gets its own median, so that one interruption does not land on a kind or a layer. The remainder is
what separates their sum from the median token.
"""

from collections.abc import Iterator
from dataclasses import asdict

import numpy as np
import pandas as pd

from bankml.bench.records import DECODE, GGML, OURS, Entry, Race, RunRecord
from bankml.report import rates

REMAINDER = "(remainder)"
OUTSIDE_LAYERS = "outside the layers"
_SUMMED = ["bytes", "blocks", "ms", "preparation_ms", "floor_ms", "in_cache_ms"]
_SIDE = ["threads", "contender"]


def by_matmul(record: RunRecord) -> pd.DataFrame:
    parts = [_parts(record, race, entry) for race, entry in _sides(record)]
    return _with_rates(record, pd.concat(parts, ignore_index=True), "tensor") if parts else pd.DataFrame()


def by_kind(record: RunRecord) -> pd.DataFrame:
    return _grouped(record, "kind")


def by_layer(record: RunRecord) -> pd.DataFrame:
    return _grouped(record, "layer")


def _sides(record: RunRecord) -> Iterator[tuple[Race, Entry]]:
    return ((race, entry) for race in record.section(DECODE) for entry in race.with_role(OURS, GGML))


def _parts(record: RunRecord, race: Race, entry: Entry) -> pd.DataFrame:
    """A row for each matmul, then the remainder."""
    matmuls = pd.DataFrame([asdict(record.model.matmuls[index]) for index in race.matmuls])
    preparation = np.median(entry.preparation_ns, axis=0) * 1e-9 if entry.preparation_ns else None
    seconds = np.median(rates.matmul_seconds(record, race, entry), axis=0)
    seconds += 0 if preparation is None else preparation
    ceilings = rates.ceilings(record)
    ceiling = np.array([ceilings.get((race.threads, entry.label, f), np.nan) for f in matmuls["format"]])
    frame = pd.DataFrame(
        {
            "tensor": matmuls["name"],
            "kind": matmuls["kind"],
            "layer": [OUTSIDE_LAYERS if pd.isna(layer) else str(int(layer)) for layer in matmuls["layer"]],
            "format": matmuls["format"],
            "kernel": matmuls["format"].map(entry.kernels),
            "rows": matmuls["rows"],
            "cols": matmuls["cols"],
            "matmuls": 1,
            "bytes": matmuls["nbytes"],
            "blocks": matmuls["blocks"],
            "ms": 1e3 * seconds,
            "preparation_ms": np.nan if preparation is None else 1e3 * preparation,
            "floor_ms": 1e3 * rates.matmul_floors(record, race, entry),
            "in_cache_ms": 1e3 * matmuls["nbytes"] / ceiling,
        }
    )
    remainder_ms = 1e3 * (rates.median_seconds(record, race, entry) - seconds.sum())
    remainder = dict.fromkeys(["tensor", "kind", "layer"], REMAINDER) | dict.fromkeys(
        ["bytes", "blocks", "matmuls"], 0
    )
    frame = pd.concat([frame, pd.DataFrame([remainder | {"ms": remainder_ms}])], ignore_index=True)
    frame.insert(0, "threads", race.threads)
    frame.insert(1, "contender", entry.label)
    return frame.astype({"rows": "Int64", "cols": "Int64"})


def _grouped(record: RunRecord, key: str) -> pd.DataFrame:
    parts = [_parts(record, race, entry) for race, entry in _sides(record)]
    if not parts:
        return pd.DataFrame()
    groups = pd.concat(parts).groupby([*_SIDE, key], sort=False)
    names = groups[["format", "kernel"]].agg(_joined)
    return _with_rates(record, names.join(groups[["matmuls", *_SUMMED]].sum(min_count=1)).reset_index(), key)


def _joined(names: pd.Series) -> str | None:
    return ", ".join(names.dropna().unique()) or None


def _with_rates(record: RunRecord, frame: pd.DataFrame, key: str) -> pd.DataFrame:
    in_cache = record.section(DECODE)[0].in_cache
    ms = frame["ms"].where((frame["bytes"] > 0) & (frame["ms"] > 0))  # the remainder has no rates
    frame = frame.assign(
        share_of_token=frame["ms"] / frame.groupby(_SIDE)["ms"].transform("sum"),
        gb_per_s=frame["bytes"] / ms / 1e6,
        ns_per_block=ms * 1e6 / frame["blocks"],
        share_of_floor=frame["floor_ms"] / ms,
        in_cache_gb_per_s=frame["bytes"] / frame["in_cache_ms"] / 1e6,
    )
    limits = zip(ms, frame["floor_ms"], frame["in_cache_ms"], strict=True)
    frame["bound"] = pd.Series([rates.bound(*row, in_cache) for row in limits], frame.index).where(ms.notna())
    ggml = frame.loc[frame["contender"] == GGML, ["threads", key, "ms"]].rename(columns={"ms": "ggml_ms"})
    frame = frame.merge(ggml.drop_duplicates(["threads", key]), how="left", on=["threads", key])
    unrated = [e.label for _, e in _sides(record) if e.role == GGML or rates.on_software(record, e)]
    frame["speedup"] = (frame["ggml_ms"] / ms).where(~frame["contender"].isin(unrated))
    return frame.drop(columns="in_cache_ms")
