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

from bankml.bench.records import DECODE, GGML, OURS, TOKEN, Entry, Race, RunRecord
from bankml.report import rates, ratios, tables
from bankml.report.canvas import FLOOR_COLOUR, Plot, canvas, colours_of, label, legend, name_rows
from bankml.report.document import Block, Folded, Heading, Table
from bankml.report.wording import counted

REMAINDER = "(remainder)"
OUTSIDE_LAYERS = "outside the layers"
_SUMMED = ["bytes", "blocks", "ms", "preparation_ms", "floor_ms", "in_cache_ms", "roof_ms"]
_SIDE = ["threads", "contender"]
_MAX_KINDS = 14
_TIMES = {"ms": ("ms", "figures"), "share_of_token": ("Of matmuls", "{:.1%}")}
_DETAILS = {
    "gb_per_s": ("GB/s", "figures"),
    "preparation_ms": ("Preparation, ms", "figures"),
    "format": ("Format", "text"),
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


def _names(record: RunRecord, race: Race) -> pd.DataFrame:
    """What each matmul is filed under."""
    matmuls = [record.model.matmuls[index] for index in race.matmuls]
    rows = [(m.name, m.kind, OUTSIDE_LAYERS if m.layer is None else str(m.layer)) for m in matmuls]
    return pd.DataFrame(rows, columns=["tensor", "kind", "layer"])


def _ratios(record: RunRecord, race: Race, entry: Entry, key: str) -> Iterator[dict[str, Any]]:
    names = _names(record, race)[key]

    def rounds(side: Entry | None) -> dict[Any, np.ndarray]:
        if side is None:
            return {}
        seconds = rates.matmul_seconds(record, race, side) + 1e-9 * np.array(side.preparation_ns or 0)
        sums = pd.DataFrame(seconds.T).groupby(names, sort=False).sum()
        return dict(zip(sums.index, sums.to_numpy(), strict=True))

    rivals = ratios.rivals(record, race, entry)
    theirs = {column: rounds(rival) for column, rival in rivals.items()}
    for name, seconds in rounds(entry).items():
        found = {column: ratios.of_parts(each.get(name), seconds) for column, each in theirs.items()}
        row = {"threads": race.threads, "contender": entry.label, key: name}
        yield row | ratios.as_columns(record, rivals, found)


def _parts(record: RunRecord, race: Race, entry: Entry) -> pd.DataFrame:
    """A row for each matmul, then the remainder."""
    matmuls = pd.DataFrame([asdict(record.model.matmuls[index]) for index in race.matmuls])
    products = (matmuls["rows"] * matmuls["cols"]).where(~matmuls["format"].map(rates.is_float))
    preparation = np.median(entry.preparation_ns, axis=0) * 1e-9 if entry.preparation_ns else None
    seconds = np.median(rates.matmul_seconds(record, race, entry), axis=0)
    seconds += 0 if preparation is None else preparation
    ceilings = rates.ceilings(record)
    ceiling = np.array([ceilings.get((race.threads, entry.label, f), np.nan) for f in matmuls["format"]])
    frame = pd.DataFrame(
        {
            **_names(record, race).to_dict("series"),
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
            "roof_ms": 1e3 * products / rates.best_roof(record, race.threads),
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
    frame["products_share"] = frame["roof_ms"] / frame["in_cache_ms"]
    frame["bound_by"] = list(map(rates.bound_by, frame["bound"], frame["products_share"]))
    ggml = frame.loc[frame["contender"] == GGML, ["threads", key, "ms"]].rename(columns={"ms": "ggml_ms"})
    frame = frame.merge(ggml.drop_duplicates(["threads", key]), how="left", on=["threads", key])
    paired = pd.DataFrame(row for race, entry in _sides(record) for row in _ratios(record, race, entry, key))
    frame = frame.merge(paired, how="left", on=[*_SIDE, key]).assign(valid=not record.invalid_reasons)
    return frame.drop(columns=["in_cache_ms", "roof_ms"])


def blocks(record: RunRecord, kinds: pd.DataFrame) -> Iterator[Block]:
    """Open only for the first contender, and only if no whole token's budget says the same."""
    layers, race = by_layer(record), record.section(DECODE)[-1]
    first, folded = race.with_role(OURS, GGML)[0].label, []
    for (threads, contender), rows in kinds.groupby(_SIDE, sort=False):
        title = f"{contender}, {counted(int(str(threads)), 'thread')}"
        table = _budget_table(rows, "kind", race.in_cache)
        if (threads, contender) == (race.threads, first) and not record.section(TOKEN):
            yield from (Heading(f"By kind: {title}", 3), table)
        else:
            folded.append(Folded(f"By kind: {title}", [table]))
        if threads == race.threads and contender in (first, GGML):
            own = layers[(layers["threads"] == threads) & (layers["contender"] == contender)]
            folded.append(Folded(f"By layer: {title}", [_budget_table(own, "layer", race.in_cache)]))
    yield Folded("More budgets, by kind and by layer", folded)


def _budget_table(rows: pd.DataFrame, key: str, in_cache: bool) -> Table:
    sums = rows[["ms", "preparation_ms", "share_of_token"]].sum(min_count=1)
    rows = pd.concat([rows, pd.DataFrame([{key: "total", "valid": True, **sums}])], ignore_index=True)
    columns = {key: (key.capitalize(), "text")} | _TIMES | tables.LIMIT_COLUMNS | tables.BOUND_COLUMN
    return tables.shown(rows, columns | tables.ratio_headers(rows, GGML) | _DETAILS, in_cache)


def draw_kinds(record: RunRecord, rows: pd.DataFrame) -> Plot:
    rows, threads = tables.on_most_threads(rows), rows["threads"].max()
    largest = rows.groupby("kind", sort=False)["ms"].max().nlargest(_MAX_KINDS).index
    rows = rows[rows["kind"].isin(largest) & (rows["bytes"] > 0)]
    names, sides = rows["kind"].unique(), rows["contender"].unique()
    height = 0.6 + len(names) * (0.1 + 0.1 * len(sides))
    plot, axes = canvas(record, f"Where the matmuls' time goes, on {counted(threads, 'thread')}", height)
    places, thickness, colours = np.arange(len(names)), 0.8 / len(sides), colours_of(record)
    handles: list[Any] = []
    for number, side in enumerate(sides):
        offset, ms = (number + 0.5) * thickness - 0.4, rows.loc[rows["contender"] == side, "ms"]
        handles.append(axes.barh(places + offset, ms, 0.92 * thickness, color=colours[side]))
    floor_ms = rows.loc[rows["contender"] == sides[0], "floor_ms"]
    if streamed := not record.section(DECODE)[0].in_cache:
        handles.append(axes.vlines(floor_ms, places - 0.45, places + 0.45, color=FLOOR_COLOUR, linewidth=2))
    name_rows(axes, places, [label(name, 22) for name in names], "ms in one token")
    legend(plot, handles, [*map(label, sides), *["memory floor"] * streamed])
    return plot


def draw_layers(record: RunRecord, rows: pd.DataFrame) -> Plot | None:
    rows, threads = tables.on_most_threads(rows), rows["threads"].max()
    if (rows := rows[rows["layer"].str.isdigit()])["layer"].nunique() < 2:
        return None
    plot, axes = canvas(record, f"Time in each layer, on {counted(threads, 'thread')}", 2.6)
    handles, sides, colours = [], rows["contender"].unique(), colours_of(record)
    for side in sides:
        own = rows[rows["contender"] == side]
        handles += axes.plot(own["layer"].astype(int), own["ms"], ".-", color=colours[side])
    if streamed := not record.section(DECODE)[0].in_cache:
        handles += axes.plot(own["layer"].astype(int), own["floor_ms"], "--", color=FLOOR_COLOUR)
    axes.set(xlabel="layer", ylabel="ms", ylim=(0, 1.05 * axes.get_ylim()[1]))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend(plot, handles, [*map(label, sides), *["memory floor"] * streamed])
    return plot
