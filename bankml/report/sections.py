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
# Each drawing, and its caption in a report. A drawing is None if the run has nothing to show in it.
PLOTS: dict[str, tuple[Callable[[RunRecord], Plot | None], str]] = {
    "end_to_end": (
        end_to_end.draw,
        "The whole model, with each contender's ratio to llama.cpp in the same rounds. Longer is better.",
    ),
    "token": (token_budget.draw, "Each part's median time and its share of the token."),
    "depth": (
        depth.draw,
        "Bands are 95% intervals. The floor falls because the KV cache is read too.",
    ),
    "matmuls": (
        matmuls.draw,
        "Median time for every matmul of one token. The floor is the time just to read the weights.",
    ),
    "speedup": (
        matmuls.draw_speedup,
        "The median ratio of paired rounds. An interval that spans 1 means no difference.",
    ),
    "kinds": (budget.draw_kinds, "Time by kind of tensor, with activation preparation included."),
    "layers": (budget.draw_layers, "The sum of each layer's median matmul times."),
    "ladder": (
        ladder.draw,
        "Every kernel for the format. A wide gap to its in-cache mark means it waits on memory.",
    ),
    "floor": (floor.draw, "Plain reads of a buffer far larger than the cache. The best one is the floor."),
    "roofline": (
        roofline,
        "A point near the sloping line waits on memory, and one far below it on arithmetic.",
    ),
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
    blocks: list[Block] = []
    for plot, section in (
        ("end_to_end", end_to_end.blocks),
        ("token", token_budget.blocks),
        ("depth", depth.blocks),
        ("matmuls", matmuls.blocks),
        ("ladder", ladder.blocks),
    ):
        if blocks := list(section(record)):
            blocks = [*_pictures(record, [plot]), *blocks]
            break
    return Document(subject(record), [*_opening(record), *blocks])


def full(record: RunRecord) -> Document:
    sections = end_to_end, token_budget, depth, matmuls, floor, budget, ladder, gpu, kernels
    blocks = [
        *_opening(record),
        *_pictures(record, list(PLOTS)),
        *(block for section in sections for block in section.blocks(record)),
        *kernels.left_out_blocks(record),
        Heading("Method"),
        Bullets([*_METHOD, *speeds.method(record), *matmuls.method(record), *record.model.notes]),
        *provenance(record),
    ]
    return Document(f"bankml benchmark: {subject(record)}", blocks)


def _opening(record: RunRecord) -> list[Block]:
    lead = [Paragraph(text, lead=True) for text in verdict.sentences(record)]
    return [*verdict.invalidity(record), *lead, *verdict.cautions(record)]


def _pictures(record: RunRecord, names: list[str]) -> Iterator[Block]:
    for draw, caption in (PLOTS[name] for name in names):
        if plot := draw(record):
            yield Picture(plot.png(), caption)
