"""The section on where a whole token's time goes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from bankml.bench.records import OURS, TOKEN, Entry, Race, RunRecord
from bankml.report import rates, ratios, tables
from bankml.report.budget import REMAINDER
from bankml.report.canvas import FLOOR_COLOUR, MUTED, Plot, label, legend, name_rows, note_of, noted_panels
from bankml.report.document import Block, Folded, Heading, Paragraph, Table
from bankml.report.frames import figures
from bankml.report.speeds import SYNTHETIC_CACHE, logits_compared
from bankml.report.wording import counted, unverified

_PARTS = {
    "part": ("Part", "text"),
    "ms": ("ms", "figures"),
    "share_of_token": ("Of token", "{:.1%}"),
    "above_floor_ms": ("Above floor, ms", "figures"),
    "share_of_floor": ("Of floor", "share"),
}
_DETAILS = {"gb_per_s": ("GB/s", "figures"), "kernel": ("Kernel", "text")}
_NOTES = {
    "routing": "Experts' rows, and their floor, count only those that a token uses.",
    "sliding_attention": "A layer with a window reads only that much of the KV cache, as its floor does.",
    "gated_delta": "gated_delta reads its state and writes it back, and its floor counts only the read.",
}
_GROUP_COLOURS = {
    "matmuls": "#1f6fc5",
    "activation preparation": "#56b4e9",
    "attention": "#1a9e77",
    "convolution": "#8c564b",
    "gated delta": "#d55e00",
    "routing": "#b5a800",
    "Hadamard rotation": "#17616e",
    "other ops": "#8a5cc2",
    "sampler": "#d4679f",
    "Python": "#e69f00",
}


def table(record: RunRecord) -> pd.DataFrame:
    """Each part's median. The remainder is what separates their sum from the median token."""
    budgets = [
        _budget(record, race, entry) for race in record.section(TOKEN) for entry in race.with_role(OURS)
    ]
    return pd.concat(budgets, ignore_index=True) if budgets else pd.DataFrame()


def _budget(record: RunRecord, race: Race, entry: Entry) -> pd.DataFrame:
    token_ms = np.median(entry.pass_ns) / 1e6
    rows = [(p.group, p.name, p.kernel, p.calls, p.nbytes, np.median(p.ns) / 1e6) for p in entry.parts]
    remainder = REMAINDER, REMAINDER, None, 0, 0, token_ms - sum(row[-1] for row in rows)
    frame = pd.DataFrame([*rows, remainder], columns=["group", "part", "kernel", "calls", "bytes", "ms"])
    frame.insert(0, "threads", race.threads)
    frame.insert(1, "depth", race.depth)
    frame.insert(2, "contender", entry.label)
    read, ms = frame["bytes"].where(frame["bytes"] > 0), frame["ms"].where(frame["ms"] > 0)
    floor_ms = 1e3 * read / rates.floor_rate(record, race)
    if entry.gpu_shares:
        kinds = [record.model.matmuls[index].kind.rpartition(".")[2] for index in race.matmuls]
        by_kind = pd.Series(1e3 * rates.matmul_floors(record, race, entry)).groupby(kinds).sum(min_count=1)
        floor_ms = floor_ms.where(frame["group"] != "matmuls", frame["part"].map(by_kind))
    frame = frame.assign(
        share_of_token=frame["ms"] / token_ms,
        gb_per_s=read / ms / 1e6,
        floor_ms=floor_ms,
        share_of_floor=floor_ms / ms,
        above_floor_ms=(frame["ms"] - floor_ms.where(read.notna(), 0)).clip(lower=0),
        logits_compared=logits_compared(record, entry),
    )
    return frame.join(pd.DataFrame(_ratios(record, race, entry)))


def _ratios(record: RunRecord, race: Race, entry: Entry) -> Iterator[dict[str, Any]]:
    """For each part, and then for the remainder, which has none."""
    rival = ratios.rivals(record, race, entry)["over_shipped"]
    theirs = {(part.group, part.name): part.ns for part in (rival.parts if rival else ())}
    for found in (*(ratios.of_parts(theirs.get((p.group, p.name)), p.ns) for p in entry.parts), None):
        yield ratios.as_columns(record, {"over_shipped": rival}, {"over_shipped": found})


def blocks(record: RunRecord, rows: pd.DataFrame) -> Iterator[Block]:
    yield Heading("Token budget")
    yield Paragraph(f"Each part's median, sampling included. {SYNTHETIC_CACHE}{unverified(record)}")
    if notes := [note for part, note in _NOTES.items() if part in set(rows["part"])]:
        yield Paragraph(" ".join(notes))
    folded, most = [], rows["threads"].max()
    for race in record.section(TOKEN):
        for entry in race.with_role(OURS):
            title = f"{entry.label}, {counted(race.threads, 'thread')}, depth {race.depth:,}"
            if entry.label == rows["contender"].iloc[0] and race.threads == most:
                yield from (Heading(title, 3), _parts(record, race, entry))
            else:
                folded.append(Folded(title, [_parts(record, race, entry)]))
    yield from folded


def _parts(record: RunRecord, race: Race, entry: Entry) -> Table:
    rows = _budget(record, race, entry)
    total = {"part": "total", **rows[["ms", "share_of_token"]].sum(), **ratios.columns(record, race, entry)}
    rows = pd.concat([rows, pd.DataFrame([total]).dropna(axis="columns")], ignore_index=True)
    return tables.shown(rows, _PARTS | tables.ratio_headers(rows, "") | _DETAILS, race.in_cache)


def draw(record: RunRecord, rows: pd.DataFrame) -> Plot:
    """The first contender on the most threads, with the shallowest depth and the deepest."""
    threads, contender = rows["threads"].max(), rows["contender"].iloc[0]
    rows = tables.on_most_threads(rows, contender)
    depths = sorted({rows["depth"].min(), rows["depth"].max()})
    if in_cache := record.section(TOKEN)[0].in_cache:
        rows = rows.assign(floor_ms=np.nan)
    title = f"Where a token goes: {label(contender, 20)}, {counted(threads, 'thread')}"
    height = 0.6 + 0.19 * rows["part"].nunique()
    plot, panels = noted_panels(title, note_of(record, whole_model=True), height, ncols=len(depths))
    for axes, depth in zip(panels, depths, strict=True):
        _part_bars(axes, rows[rows["depth"] == depth], named=axes is panels[0])
        longest = rows[["ms", "floor_ms"]].max().max()
        axes.set_xlim(min(0, rows["ms"].min()), (1 + 0.26 * len(depths)) * longest)
    groups = [group for group in _GROUP_COLOURS if group in set(rows["group"])]
    handles: list[Any] = [Patch(color=_GROUP_COLOURS[group]) for group in groups]
    floor = Line2D([], [], color=FLOOR_COLOUR, marker="|", markersize=11, markeredgewidth=2, linestyle="")
    legend(plot, handles + [floor] * (not in_cache), groups + ["memory floor"] * (not in_cache))
    return plot


def _part_bars(axes: Axes, rows: pd.DataFrame, named: bool) -> None:
    places = np.arange(len(rows))
    axes.barh(places, rows["ms"], 0.72, color=[_GROUP_COLOURS.get(group, MUTED) for group in rows["group"]])
    axes.vlines(rows["floor_ms"], places - 0.45, places + 0.45, color=FLOOR_COLOUR, linewidth=2)
    ends = rows[["ms", "floor_ms"]].max(axis=1).clip(lower=0)
    for place, (end, share) in enumerate(zip(ends, rows["share_of_token"], strict=True)):
        axes.annotate(
            f"{share:.1%}", (end, place), (4, 0), textcoords="offset points", va="center", fontsize=9
        )
    unit = f"ms, of {figures(rows['ms'].sum())}\nat depth {rows['depth'].iloc[0]:,}"
    name_rows(axes, places, [label(name, 22) * named for name in rows["part"]], unit)
