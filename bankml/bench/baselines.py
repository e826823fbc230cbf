"""What our kernels are raced against: ggml, and plain reads of memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import cycle

import numpy as np

from bankml.bench import machine
from bankml.bench.contenders import inputs_of, names_by_kind, wake_our_threads
from bankml.bench.records import FLOOR, GGML, Machine
from bankml.bench.workload import Job, total_bytes
from bankml.reference.ggml_graph import Graph, Weights
from bankml.reference.threadpools import pause_threadpools, threadpool
from bankml.timing import Contender, workers_apart
from bankml_kernels.runtime.bandwidth import READ_PATTERNS, read_step
from bankml_kernels.runtime.memory import huge_empty
from bankml_kernels.runtime.program import Program

MIN_FLOOR_BYTES = 256 * 2**20


def floor_bytes(host: Machine) -> int:
    return max(MIN_FLOOR_BYTES, 2 * machine.streamed_bytes(host))


def floor_contenders(nbytes: int) -> list[Contender]:
    data = huge_empty(nbytes)
    # Distinct contents: pages that are untouched or identical may all be one page, which stays in cache.
    for start in range(0, nbytes, 2**24):
        part = data[start : start + 2**24].view(np.uint64)
        part[:] = np.arange(start, start + len(part))
    programs = {pattern: Program([read_step(pattern, data)]) for pattern in READ_PATTERNS}
    return [
        Contender(
            pattern,
            program.run,
            wake_our_threads,
            is_rival=False,
            native_seconds=np.sum,
            role=FLOOR,
            bytes_read=nbytes,
        )
        for pattern, program in programs.items()
    ]


def ggml_contender(slices: Sequence[Sequence[Job]], tokens: int, repeats: int = 1) -> Contender:
    """A graph for each slice."""
    jobs = [job for part in slices for job in part]
    weights = Weights([(job.blocks, job.matmul.format, job.stack) for job in jobs])
    graphs, nodes = list[Graph](), list[tuple[Graph, int]]()
    for part in slices:
        places = [*range(len(nodes), len(nodes) + len(part))]
        graphs.append(Graph(weights, inputs_of(part, tokens) * repeats, places * repeats))
        nodes += [(graphs[-1], node) for node in range(len(part))]
    coming = cycle(graphs)
    return Contender(
        label=GGML,
        role=GGML,
        kernels=names_by_kind(zip((job.matmul.format for job in jobs), weights.placements, strict=True)),
        bytes_read=total_bytes(jobs) * repeats,
        run=lambda threads: next(coming).run_timed(threads),
        warm_up=ggml_waker(),
        turn=ggml_turn,
        repeats=repeats,
        slices=len(graphs),
        output=lambda place: Graph.output(*nodes[place]),
        streamed=weights.memory,
        split=lambda place, timing: timing.node_seconds[np.newaxis],
        native_seconds=lambda timing: timing.seconds,
    )


@cache
def ggml_waker() -> Callable[[int], object]:
    x = np.zeros((1, 32), np.float32)
    return Graph(Weights([(np.zeros((64, x.nbytes), np.uint8), "F32")]), [x]).run


@contextmanager
def ggml_turn(threads: int) -> Iterator[None]:
    """ggml's workers have CPUs of their own during its turn, and leave them to the next side after it."""
    threadpool(threads)  # workers that started any later would inherit this thread's one CPU
    try:
        with workers_apart(threads):
            yield
    finally:
        pause_threadpools()
