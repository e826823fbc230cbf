"""The section on where a token's matmul time goes.

Each matmul gets its own median, so that one interruption does not land on a kind or a layer. The remainder is
what separates their sum from the median token.
"""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from bankml.bench.records import DECODE, GGML, OURS, Entry, Race, RunRecord
from bankml.report import rates
from bankml.report.canvas import FLOOR_COLOUR, Plot, canvas, colours_of, label, legend, name_rows
from bankml.report.document import Block, Folded, Heading, Paragraph, Table
from bankml.report.frames import table_of
from bankml.report.tables import bound_by
from bankml.report.wording import counted, times

REMAINDER = "(remainder)"
OUTSIDE_LAYERS = "outside the layers"
_SUMMED = ["bytes", "blocks", "ms", "preparation_ms", "floor_ms", "in_cache_ms"]
_SIDE = ["threads", "contender"]
_MAX_KINDS = 14
_BUDGET = {
    "format": ("Format", "text"),
    "matmuls": ("Matmuls", "{:,.0f}"),
    "mb": ("MB", "figures"),
    "ms": ("ms", "{:,.3f}"),
    "preparation_ms": ("of it, preparation", "{:,.3f}"),
    "share_of_token": ("Of token", "{:.1%}"),
    "gb_per_s": ("GB/s", "figures"),
    "ns_per_block": ("ns a block", "figures"),
    "share_of_floor": ("Of floor", "{:.0%}"),
    "bound": ("Bound by", "text"),
    "ggml_ms": ("ggml ms", "{:,.3f}"),
    "against": ("Against ggml", "aligned"),
}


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


def blocks(record: RunRecord, kinds: pd.DataFrame) -> Iterator[Block]:
    layers = by_layer(record)
    yield Heading("Matmul budget")
    yield Paragraph(
        "Each matmul's median time. The remainder brings their sum to the median token: it holds the start "
        "of the pass and interruptions, and noise can make it negative."
    )
    headline = record.section(DECODE)[-1].with_role(OURS, GGML)[0].label
    folded_kinds, folded_layers = [], []
    for (threads, contender), rows in kinds.groupby(["threads", "contender"], sort=False):
        title = f"{contender}, {counted(int(str(threads)), 'thread')}"
        if contender == headline:
            yield from (Heading(title, 3), _budget_table(rows, "kind"))
        else:
            folded_kinds.append(Folded(f"By kind: {title}", [_budget_table(rows, "kind")]))
        if contender in (headline, GGML):
            own = layers[(layers["threads"] == threads) & (layers["contender"] == contender)]
            folded_layers.append(Folded(f"By layer: {title}", [_budget_table(own, "layer")]))
    yield from (*folded_kinds, *folded_layers)


def _budget_table(rows: pd.DataFrame, key: str) -> Table:
    sums = rows[["matmuls", "bytes", "ms", "preparation_ms", "share_of_token", "ggml_ms"]].sum(min_count=1)
    rows = pd.concat([rows, pd.DataFrame([{key: "total", **sums}])], ignore_index=True)
    shown = rows.assign(
        mb=rows["bytes"].where(rows["bytes"] > 0) / 1e6,
        matmuls=rows["matmuls"].where(rows["matmuls"] > 0),
        ggml_ms=rows["ggml_ms"] if rows["speedup"].notna().any() else None,
        against=rows["speedup"].map(times, na_action="ignore"),
        bound=bound_by(rows),
    )
    return table_of(shown, {key: (key.capitalize(), "text")} | _BUDGET)


def draw_kinds(record: RunRecord, rows: pd.DataFrame) -> Plot:
    rows, threads = _at_most_threads(rows)
    largest = rows.groupby("kind", sort=False)["ms"].max().nlargest(_MAX_KINDS).index
    rows = rows[rows["kind"].isin(largest) & (rows["bytes"] > 0)]
    names, sides = rows["kind"].unique(), rows["contender"].unique()
    height = 1.5 + len(names) * (0.12 + 0.14 * len(sides))
    plot, axes = canvas(record, f"Where the matmuls' time goes, on {counted(threads, 'thread')}", height)
    places, thickness, colours = np.arange(len(names)), 0.8 / len(sides), colours_of(record)
    handles: list[Any] = []
    for number, side in enumerate(sides):
        offset, ms = (number + 0.5) * thickness - 0.4, rows.loc[rows["contender"] == side, "ms"]
        handles.append(axes.barh(places + offset, ms, 0.92 * thickness, color=colours[side]))
    floor_ms = rows.loc[rows["contender"] == sides[0], "floor_ms"]
    handles.append(axes.vlines(floor_ms, places - 0.45, places + 0.45, color=FLOOR_COLOUR, linewidth=2))
    name_rows(axes, places, [label(name) for name in names], "milliseconds in one token")
    legend(plot, handles, [*map(label, sides), "memory floor"])
    return plot


def draw_layers(record: RunRecord, rows: pd.DataFrame) -> Plot | None:
    rows, threads = _at_most_threads(rows)
    if (rows := rows[rows["layer"].str.isdigit()])["layer"].nunique() < 2:
        return None
    plot, axes = canvas(record, f"Time in each layer, on {counted(threads, 'thread')}", 3.3)
    handles, sides, colours = [], rows["contender"].unique(), colours_of(record)
    for side in sides:
        own = rows[rows["contender"] == side]
        handles += axes.plot(own["layer"].astype(int), own["ms"], ".-", color=colours[side])
    handles += axes.plot(own["layer"].astype(int), own["floor_ms"], "--", color=FLOOR_COLOUR)
    axes.set(xlabel="layer", ylabel="milliseconds", ylim=(0, 1.1 * rows[["ms", "floor_ms"]].max().max()))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend(plot, handles, [*map(label, sides), "memory floor"])
    return plot


def _at_most_threads(rows: pd.DataFrame) -> tuple[pd.DataFrame, int]:
    return rows[rows["threads"] == rows["threads"].max()], int(rows["threads"].max())
