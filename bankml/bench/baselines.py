"""What our kernels are raced against: ggml, and plain reads of memory."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from bankml.bench.contenders import Contender, activations, names_by_kind, wake_our_threads
from bankml.bench.records import FLOOR, GGML
from bankml.bench.workload import Job, sharing_an_input, total_bytes
from bankml.reference.ggml_graph import Graph, Weights
from bankml_kernels.memory import huge_empty
from bankml_kernels.program import Program
from bankml_kernels.streams import READ_PATTERNS, read_step


def floor_contenders(nbytes: int) -> list[Contender]:
    data = huge_empty(nbytes)
    # Distinct contents: pages that are untouched or identical may all be one page, which stays in cache.
    for start in range(0, nbytes, 2**24):
        part = data[start : start + 2**24].view(np.uint64)
        part[:] = np.arange(start, start + len(part))
    programs = {pattern: Program([read_step(pattern, data)]) for pattern in READ_PATTERNS}
    return [
        Contender(pattern, FLOOR, {}, nbytes, program.run, wake_our_threads, native_seconds=np.sum)
        for pattern, program in programs.items()
    ]


def ggml_contender(jobs: Sequence[Job], tokens: int, repeats: int = 1) -> Contender:
    weights = Weights([(job.blocks, job.matmul.format) for job in jobs])
    inputs = [x for group in sharing_an_input(jobs) for x in [activations(group[0], tokens)] * len(group)]
    graph = Graph(weights, inputs * repeats, [*range(len(jobs))] * repeats)
    return Contender(
        label=GGML,
        role=GGML,
        kernels=names_by_kind(zip((job.matmul.format for job in jobs), weights.placements, strict=True)),
        bytes_read=total_bytes(jobs) * repeats,
        run=graph.run_timed,
        wake=ggml_waker(),
        repeats=repeats,
        output=graph.output,
        split=lambda timing: (timing.node_seconds, None),
        native_seconds=lambda timing: timing.seconds,
    )


@cache
def ggml_waker() -> Callable[[int], object]:
    x = np.zeros((1, 32), np.float32)
    return Graph(Weights([(np.zeros((64, x.nbytes), np.uint8), "F32")]), [x]).run
