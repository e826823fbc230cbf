"""Records what each thread does during one typical token."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bankml.bench.records import NOT_KEPT, Slice, Timeline, TimelineStep
from bankml.engine import Session
from bankml.model.graph import Node
from bankml_kernels.runtime.pool import empty_trace
from bankml_kernels.runtime.program import Trace, tracing
from bankml_kernels.runtime.sharing import END, START, STOLEN, TAKEN

MAX_SLICES = 40_000  # in a run: about 1 MiB of run.json
_FEWEST_TOKENS, _MOST_TOKENS, _SECONDS = 3, 9, 1.0
_PYTHON = TimelineStep("Python", "Python", "interpreter")
_SAMPLER = TimelineStep("sampler", "sampler", "default chain")


@dataclass(frozen=True)
class _Token:
    traces: Sequence[Trace]
    start: int  # these are on the traces' clock
    fed: int
    end: int


def timeline_of(
    session: Session, sample: Callable[[np.ndarray], object], token: int, depth: int, most_slices: int
) -> Timeline:
    """Feeds `token` at `depth` several times in a row, and keeps the time that took the median."""
    _traced(session, sample, token, depth)  # wakes the threads
    tokens, deadline = list[_Token](), time.monotonic() + _SECONDS
    for count in range(_MOST_TOKENS):
        if count >= _FEWEST_TOKENS and count % 2 and time.monotonic() > deadline:
            break
        tokens.append(_traced(session, sample, token, depth))
    typical = sorted(tokens, key=lambda each: each.end - each.start)[len(tokens) // 2]
    nodes = session.pass_of(1).nodes
    steps = [TimelineStep(node.name, node.op, node.kernel) for node in nodes for _ in node.steps]
    steps, marks = _within(most_slices, [_PYTHON, *steps, _PYTHON, _SAMPLER], _marks(typical, nodes))
    tracks = (
        tuple(
            Slice(step, mark[START] - typical.start, mark[END] - mark[START], mark[TAKEN], mark[STOLEN])
            for step, mark in enumerate(track)
            if mark[END]
        )
        for track in marks.tolist()
    )
    return Timeline(len(tokens), tuple(steps), tuple(tracks))


def _traced(session: Session, sample: Callable[[np.ndarray], object], token: int, depth: int) -> _Token:
    session.rewind(depth)
    with tracing() as traces:
        start = time.monotonic_ns()
        logits = session.feed([token])
        fed = time.monotonic_ns()
    sample(logits)
    return _Token(traces, start, fed, time.monotonic_ns())


def _marks(token: _Token, nodes: Sequence[Node]) -> np.ndarray:
    """Of the Python before the nodes, of their steps, of the Python after them, and of the sampler."""
    own = {id(step) for node in nodes for step in node.steps}  # a Python kernel may run other programs
    stages = [trace.marks for trace in token.traces if id(trace.steps[0]) in own]
    threads = max(map(len, stages))
    parts = [np.pad(stage, [(0, threads - len(stage)), (0, 0), (0, 0)]) for stage in stages]
    marks = np.concatenate([empty_trace(threads, 1), *parts, empty_trace(threads, 2)], axis=1)
    first, last = _span(marks)
    marks[0, [0, -2, -1], START] = token.start, last, token.fed
    marks[0, [0, -2, -1], END] = first, token.fed, token.end
    return marks


def _span(marks: np.ndarray) -> tuple[int, int]:
    return marks[..., START][marks[..., END] > 0].min(), marks[..., END].max()


def _within(
    most_slices: int, steps: list[TimelineStep], marks: np.ndarray
) -> tuple[list[TimelineStep], np.ndarray]:
    """The middle gives way to one step. Layers resemble each other, and the ends of a token do not."""
    slices = (marks[..., END] > 0).sum(axis=0)
    half = (most_slices - len(marks)) // 2
    head, tail = (max(1, int((np.cumsum(each) <= half).sum())) for each in (slices, slices[::-1]))
    if slices.sum() <= most_slices or head + tail >= len(steps):
        return steps, marks
    gap = empty_trace(len(marks), 1)
    gap[..., START], gap[..., END] = _span(marks[:, head:-tail])
    step = TimelineStep(f"{len(steps) - head - tail:,} steps not kept", NOT_KEPT, "")
    kept = np.concatenate([marks[:, :head], gap, marks[:, -tail:]], axis=1)
    return [*steps[:head], step, *steps[-tail:]], kept
