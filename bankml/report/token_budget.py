"""The section on where a whole token's time goes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from bankml.bench.records import OURS, TOKEN, Entry, Race, RunRecord
from bankml.report import rates
from bankml.report.budget import REMAINDER
from bankml.report.canvas import FLOOR_COLOUR, MUTED, Plot, canvas, label, legend, name_rows, style
from bankml.report.document import Block, Folded, Heading, Paragraph, Table
from bankml.report.frames import figures, table_of
from bankml.report.speeds import SYNTHETIC_CACHE, logits_compared
from bankml.report.wording import counted, unverified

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
_GROUP_COLOURS = {
    "matmuls": "#1f6fc5",
    "activation preparation": "#56b4e9",
    "attention": "#1a9e77",
    "convolution": "#8c564b",
    "other ops": "#8a5cc2",
    "sampler": "#d4679f",
    "Python": "#e69f00",
}
_NAMED_SHARE = 0.02  # smaller parts of a token are left to its table


def table(record: RunRecord) -> pd.DataFrame:
    """Each part's median. The remainder is what separates their sum from the median token."""
    budgets = [
        _budget(record, race, entry) for race in record.section(TOKEN) for entry in race.with_role(OURS)
    ]
    return pd.concat(budgets, ignore_index=True) if budgets else pd.DataFrame()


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
        logits_compared=logits_compared(record, entry),
    )


def blocks(record: RunRecord, rows: pd.DataFrame) -> Iterator[Block]:
    yield Heading("Whole-token budget")
    yield Paragraph(
        "From a token's id to the next one's. Each part is its median, and the remainder brings their sum to "
        f"the median token, so noise can make it negative. {SYNTHETIC_CACHE}{unverified(record)}"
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


def _parts(rows: pd.DataFrame) -> Table:
    sums = rows[["bytes", "ms", "share_of_token", "floor_ms"]].sum()
    rates = {"gb_per_s": sums["bytes"] / sums["ms"] / 1e6, "share_of_floor": sums["floor_ms"] / sums["ms"]}
    rows = pd.concat([rows, pd.DataFrame([{"part": "total", **sums, **rates}])], ignore_index=True)
    mb, calls = rows["bytes"].where(rows["bytes"] > 0) / 1e6, rows["calls"].where(rows["calls"] > 0)
    return table_of(rows.assign(mb=mb, calls=calls), _PARTS)


def _headline(rows: pd.DataFrame) -> tuple[pd.DataFrame, int, str, list[int]]:
    """The first contender on the most threads, with the shallowest depth and the deepest."""
    threads, contender = rows["threads"].max(), rows["contender"].iloc[0]
    rows = rows[(rows["threads"] == threads) & (rows["contender"] == contender)]
    return rows, threads, contender, sorted({rows["depth"].min(), rows["depth"].max()})


def draw(record: RunRecord, rows: pd.DataFrame) -> Plot:
    rows, threads, contender, depths = _headline(rows)
    title = f"Where a whole token goes: {label(contender)} kernels, {counted(threads, 'thread')}"
    plot, first = canvas(record, title, 1.7 + 0.26 * rows["part"].nunique(), len(depths), whole_model=True)
    for place, depth in enumerate(depths):
        axes = style(plot.add_subplot(1, len(depths), place + 1)) if place else first
        _part_bars(axes, rows[rows["depth"] == depth], named=not place)
        axes.set_xlim(
            min(0, rows["ms"].min()), (1.1 + 0.14 * len(depths)) * rows[["ms", "floor_ms"]].max().max()
        )
    groups = [group for group in _GROUP_COLOURS if group in set(rows["group"])]
    handles: list[Any] = [Patch(color=_GROUP_COLOURS[group]) for group in groups]
    floor = Line2D([], [], color=FLOOR_COLOUR, marker="|", markersize=12, markeredgewidth=2, linestyle="")
    legend(plot, [*handles, floor], [*groups, "memory floor"])
    return plot


def _part_bars(axes: Axes, rows: pd.DataFrame, named: bool) -> None:
    places = np.arange(len(rows))
    axes.barh(places, rows["ms"], 0.72, color=[_GROUP_COLOURS.get(group, MUTED) for group in rows["group"]])
    axes.vlines(rows["floor_ms"], places - 0.45, places + 0.45, color=FLOOR_COLOUR, linewidth=2)
    ends = rows[["ms", "floor_ms"]].max(axis=1).clip(lower=0)
    for place, (end, share) in enumerate(zip(ends, rows["share_of_token"], strict=True)):
        axes.annotate(
            f"{share:.1%}", (end, place), (5, 0), textcoords="offset points", va="center", fontsize=9
        )
    unit = f"milliseconds, of {figures(rows['ms'].sum())} at a depth of {rows['depth'].iloc[0]:,}"
    name_rows(axes, places, [label(name) * named for name in rows["part"]], unit)


def sentences(record: RunRecord) -> Iterator[str]:
    rows = table(record)
    if rows.empty:
        return
    rows, threads, contender, depths = _headline(rows)
    for depth in depths:
        own = rows[rows["depth"] == depth]
        shares = own.groupby("group")["share_of_token"].sum().drop(REMAINDER).sort_values(ascending=False)
        named = ", ".join(f"{group} {share:.0%}" for group, share in shares.items() if share >= _NAMED_SHARE)
        yield (
            f"At a depth of {depth:,}, a whole token with its sampling takes {figures(own['ms'].sum())} ms "
            f"on the {contender} kernels and {counted(threads, 'thread')}: {named}."
        )
