"""The benchmark report: which tables, plots and sections there are, and their order."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import pandas as pd

from bankml.bench.records import RunRecord
from bankml.report import (
    budget,
    depth,
    end_to_end,
    floor,
    gpu,
    headline,
    kernels,
    ladder,
    matmuls,
    method,
    tables,
    token_budget,
)
from bankml.report.canvas import Plot
from bankml.report.document import Block, Columns, Document, Folded, Picture, contents_of
from bankml.report.provenance import provenance
from bankml.report.roofline import roofline
from bankml.report.wording import subject

TABLES: dict[str, Callable[[RunRecord], pd.DataFrame]] = {
    "end_to_end": end_to_end.table,
    "token": token_budget.table,
    "depth": depth.table,
    "ab": matmuls.table,
    "floor": floor.table,
    "read_patterns": floor.read_patterns,
    "budget": budget.by_kind,
    "layers": budget.by_layer,
    "matmuls": budget.by_matmul,
    "ladder": ladder.table,
    "ceiling": kernels.ceiling,
    "gpu": gpu.streams,
    "gpu_shares": gpu.shares,
    "bits": kernels.bits,
    "checks": kernels.checks,
    "left_out": kernels.left_out,
    "conditions": tables.conditions,
    "samples": tables.samples,
}
# Each plot's table, its drawing from that table's rows, and its caption in a report.
PLOTS: dict[str, tuple[str, Callable[[RunRecord, pd.DataFrame], Plot | None], str]] = {
    "end_to_end": ("end_to_end", end_to_end.draw, "Longer is better. Ratios are against llama.cpp."),
    "token": ("token", token_budget.draw, "Each part's median time, and its share of the token."),
    "depth": ("depth", depth.draw, "Bands are 95% intervals, and the floor's range during the run."),
    "matmuls": ("ab", matmuls.draw, "Median times. Ratios are against ggml."),
    "speedup": ("ab", matmuls.draw_speedup, "The median ratio of paired rounds."),
    "kinds": ("budget", budget.draw_kinds, "With the preparation of activations included."),
    "layers": ("layers", budget.draw_layers, "The sum of each layer's median matmul times."),
    "ladder": ("ladder", ladder.draw, "A wide gap to the in-cache mark means a wait for memory."),
    "floor": ("read_patterns", floor.draw, "Plain reads of a buffer far larger than the cache, in one race."),
    "roofline": (
        "conditions",
        roofline,
        "Near the slope a kernel waits on memory; far below it, on arithmetic.",
    ),
}
# By its table, which leaves the section out if it is empty: its blocks, and the plots that belong to it.
_SECTIONS: dict[str, tuple[Callable[[RunRecord, pd.DataFrame], Iterator[Block]], tuple[str, ...]]] = {
    "end_to_end": (end_to_end.blocks, ()),
    "token": (token_budget.blocks, ()),
    "depth": (depth.blocks, ()),
    "ab": (matmuls.blocks, ()),
    "budget": (budget.blocks, ("matmuls", "speedup", "kinds", "layers", "floor")),
    "ladder": (ladder.blocks, ("ladder", "floor")),
}
# Those of these that a run has come straight after the first screen, up to so many.
_LEADING_PLOTS = (
    "end_to_end",
    "token",
    "depth",
    "roofline",
    "matmuls",
    "kinds",
    "speedup",
    "ladder",
    "floor",
)
_LEADING_IN_A_PAGE, _LEADING_IN_A_NOTEBOOK = 4, 2


def summary(record: RunRecord) -> Document:
    """What a notebook shows: the first screen and the first plots."""
    leading = islice(pictures(record, _LEADING_PLOTS), _LEADING_IN_A_NOTEBOOK)
    plots = Columns([picture for _, picture in leading])
    return Document(subject(record), [*headline.blocks(record), plots, method.terms(record)])


def full(record: RunRecord) -> Document:
    plots, body = dict(pictures(record, PLOTS)), list[Block]()
    leading = [name for name in _LEADING_PLOTS if name in plots][:_LEADING_IN_A_PAGE]
    opening = [*headline.blocks(record), Columns([plots.pop(name) for name in leading])]
    for name, (_, own) in _SECTIONS.items():
        if blocks := list(tabulated(record, name)):
            more = [plots.pop(plot) for plot in own if plot in plots]
            body += [*blocks, *[Folded("More plots", [Columns(more)])] * bool(more)]
    body += [*gpu.blocks(record), *kernels.blocks(record), *kernels.left_out_blocks(record)]
    body += [Folded("More plots", [Columns(list(plots.values()))])] * bool(plots)
    body += [method.folded(record), *provenance(record)]
    blocks = [*opening, contents_of(body), method.terms(record), *body]
    return Document(f"bankml benchmark: {subject(record)}", blocks)


def draw(record: RunRecord, name: str) -> Plot | None:
    """None if the run has nothing to show in it."""
    table, drawing, _ = PLOTS[name]
    return None if (rows := TABLES[table](record)).empty else drawing(record, rows)


def pictures(record: RunRecord, names: Iterable[str]) -> Iterator[tuple[str, Picture]]:
    return ((name, Picture(plot.svg(), PLOTS[name][2])) for name in names if (plot := draw(record, name)))


def tabulated(record: RunRecord, *names: str) -> Iterator[Block]:
    for name in names:
        if not (rows := TABLES[name](record)).empty:
            yield from _SECTIONS[name][0](record, rows)
