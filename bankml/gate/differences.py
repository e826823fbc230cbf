"""Runs an engine beside another, or beside llama.cpp, and measures each tensor's difference."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np

from bankml.engine import Engine
from bankml.errors import BankmlError
from bankml.gate.bits import same_bits, ulps
from bankml.gate.traces import llama_tensors, traced_llama
from bankml.model.graph import Node
from bankml.model.states import BATCH_TOKENS

LLAMA_CPP = "llama.cpp"


@dataclass(frozen=True)
class Difference:
    """One tensor of one batch. The last four fields describe its first differing value, if it has one."""

    batch: int
    tensor: str
    layer: int | None
    op: str
    kernel: str
    values: int
    differing: int
    ulps: float  # the largest error
    position: int | None = None  # of the token, in the whole sequence
    column: int | None = None
    a: float | None = None
    b: float | None = None


def differences(engine: Engine, other: Engine | None, feeds: Sequence[list[int]]) -> Iterator[Difference]:
    """In the order computed. With no `other`, against llama.cpp."""
    batches = [ids[at : at + BATCH_TOKENS] for ids in feeds for at in range(0, len(ids), BATCH_TOKENS)]
    session = engine.session()
    with _tracer(engine, other, sum(map(len, feeds))) as trace:
        for number, batch in enumerate(batches):
            ours, theirs = session.trace(batch), trace(batch)
            while ours:
                node, values = ours.pop(0)
                if node.name not in theirs or theirs[node.name].size != values.size:
                    raise BankmlError(f"the other side has no tensor like {node.name}, {values.shape}")
                expected = theirs.pop(node.name).reshape(values.shape)
                yield _difference(number, node, values, expected, len(session.tokens) - len(values))


@contextmanager
def _tracer(
    engine: Engine, other: Engine | None, tokens: int
) -> Iterator[Callable[[list[int]], dict[str, np.ndarray]]]:
    if other is not None:
        session = other.session()
        yield lambda ids: {node.name: values for node, values in session.trace(ids)}
        return
    with traced_llama(engine, tokens) as llama:
        yield partial(llama_tensors, llama)


def _difference(batch: int, node: Node, ours: np.ndarray, theirs: np.ndarray, position: int) -> Difference:
    about = batch, node.name, node.layer, node.op, node.kernel, ours.size
    differs = ~same_bits(ours, theirs)
    if not differs.any():
        return Difference(*about, 0, 0.0)
    at = divmod(int(differs.argmax()), ours.shape[1])
    worst = float(ulps(ours, theirs).max())
    return Difference(
        *about, int(differs.sum()), worst, position + at[0], at[1], float(ours[at]), float(theirs[at])
    )
