"""The benchmark report: which tables, plots and sections there are, and their order."""

from collections.abc import Callable, Iterator

import pandas as pd

from bankml.bench.records import RunRecord
from bankml.report import (
    budget,
    depth,
    end_to_end,
    floor,
    gpu,
    kernels,
    ladder,
    matmuls,
    speeds,
    tables,
    token_budget,
    verdict,
)
from bankml.report.canvas import Plot
from bankml.report.document import Block, Bullets, Document, Heading, Paragraph, Picture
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
    "end_to_end": (
        "end_to_end",
        end_to_end.draw,
        "The whole model, with each contender's ratio to llama.cpp in the same rounds. Longer is better.",
    ),
    "token": ("token", token_budget.draw, "Each part's median time and its share of the token."),
    "depth": (
        "depth",
        depth.draw,
        "Bands are 95% intervals. The floor falls because the KV cache is read too.",
    ),
    "matmuls": (
        "ab",
        matmuls.draw,
        "Median time for every matmul of one token. The floor is the time just to read the weights.",
    ),
    "speedup": (
        "ab",
        matmuls.draw_speedup,
        "The median ratio of paired rounds. An interval that spans 1 means no difference.",
    ),
    "kinds": ("budget", budget.draw_kinds, "Time by kind of tensor, with activation preparation included."),
    "layers": ("layers", budget.draw_layers, "The sum of each layer's median matmul times."),
    "ladder": (
        "ladder",
        ladder.draw,
        "Every kernel for the format. A wide gap to its in-cache mark means it waits on memory.",
    ),
    "floor": (
        "read_patterns",
        floor.draw,
        "Plain reads of a buffer far larger than the cache. The best one is the floor.",
    ),
    "roofline": (
        "budget",
        roofline,
        "A point near the sloping line waits on memory, and one far below it on arithmetic.",
    ),
}
# By its table. A section whose table is empty is left out.
_SECTIONS: dict[str, Callable[[RunRecord, pd.DataFrame], Iterator[Block]]] = {
    "end_to_end": end_to_end.blocks,
    "token": token_budget.blocks,
    "depth": depth.blocks,
    "ab": matmuls.blocks,
    "floor": floor.blocks,
    "budget": budget.blocks,
    "ladder": ladder.blocks,
}
_METHOD = (
    "A contender has no speed if a kernel of its failed the conformance check, or if its results on this "
    "model are far from ggml's.",
    "Contenders and read patterns take turns in rotating order. Each ratio is the median over rounds of the "
    "ratio within a round, with an order-statistic interval from 5 rounds on. The p95 is by nearest rank.",
    "On several threads, a pause lets one side's workers stop spinning before the next side's are woken, and "
    "both sides' workers are kept off the main thread's CPU.",
    "GB/s counts the weights' bytes in the file, and 1 GB is 10^9 bytes. The floor is the best read pattern "
    "in the same rounds.",
)


def summary(record: RunRecord) -> Document:
    """What a notebook shows: the verdict, and the first section that was measured."""
    names = "end_to_end", "token", "depth", "matmuls", "ladder"
    first = [name for name in names if not TABLES[PLOTS[name][0]](record).empty][:1]
    blocks = [*pictures(record, *first), *tabulated(record, *(PLOTS[name][0] for name in first))]
    return Document(subject(record), [*_opening(record), *blocks])


def full(record: RunRecord) -> Document:
    blocks = [
        *_opening(record),
        *pictures(record, *PLOTS),
        *tabulated(record, *_SECTIONS),
        *gpu.blocks(record),
        *kernels.blocks(record),
        *kernels.left_out_blocks(record),
        Heading("Method"),
        Bullets([*_METHOD, *speeds.method(record), *matmuls.method(record), *record.model.notes]),
        *provenance(record),
    ]
    return Document(f"bankml benchmark: {subject(record)}", blocks)


def _opening(record: RunRecord) -> list[Block]:
    lead = [Paragraph(text, lead=True) for text in verdict.sentences(record)]
    return [*verdict.invalidity(record), *lead, *verdict.cautions(record)]


def draw(record: RunRecord, name: str) -> Plot | None:
    """None if the run has nothing to show in it."""
    table, drawing, _ = PLOTS[name]
    return None if (rows := TABLES[table](record)).empty else drawing(record, rows)


def pictures(record: RunRecord, *names: str) -> list[Block]:
    return [Picture(plot.png(), PLOTS[name][2]) for name in names if (plot := draw(record, name))]


def tabulated(record: RunRecord, *names: str) -> Iterator[Block]:
    for name in names:
        if not (rows := TABLES[name](record)).empty:
            yield from _SECTIONS[name](record, rows)
