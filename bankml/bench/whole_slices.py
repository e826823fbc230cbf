"""A whole model's pass in slices: a prompt a few blocks at a time, and decoding a few tokens at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count, pairwise

import numpy as np

from bankml.bench.whole_contenders import ModelContender
from bankml.timing import Contender


def bounds(things: int, slices: int) -> list[tuple[int, int]]:
    """Cuts them as evenly as may be."""
    return list(pairwise(things * place // slices for place in range(slices + 1)))


def decoding_in_slices(
    side: ModelContender,
    depth: int,
    ids: Sequence[int],
    slices: int,
    rehearse: bool,
    step: Callable[[int], object],
) -> Contender:
    """`step` decodes one token. With `rehearse`, an untimed one first fills the CPU's cache as usual."""
    parts, place = bounds(len(ids), slices), 0

    def warm_up(threads: int) -> None:
        first = parts[place][0]
        if first == 0:
            side.session.rewind(depth)
        if rehearse:
            side.session.rewind(depth + first)  # where a hybrid model keeps its state
            step(ids[first])
            side.session.rewind(depth + first)
        if side.warm_up:
            side.warm_up(threads)

    def run(threads: int) -> object:
        nonlocal place
        for token in ids[slice(*parts[place])]:
            result = step(token)
        place = (place + 1) % slices
        return None if place else result

    return replace(side, run=run, warm_up=warm_up, slices=slices)


@contextmanager
def prompt_in_slices(
    side: ModelContender, ids: Sequence[int], blocks: int, slices: int
) -> Iterator[Contender]:
    """Shorter batches would change what is measured, so the prompt goes in whole, and pauses between blocks.

    llama.cpp can only call back, so each pass runs on a stack of its own. `blocks` counts the whole batches'.
    """
    from greenlet import greenlet

    stops, place = {end for _, end in bounds(blocks, slices)[:-1]}, 0
    racer, feeding = greenlet.getcurrent(), greenlet()
    logits: np.ndarray | None = None

    def feed() -> None:
        nonlocal logits
        done = count(1)
        logits = side.session.feed_in_blocks(ids, lambda: next(done) in stops and racer.switch())

    def warm_up(threads: int) -> None:
        if place == 0:
            side.session.rewind(0)
        if side.warm_up:
            side.warm_up(threads)

    def run(threads: int) -> np.ndarray | None:
        nonlocal place, feeding
        feeding = feeding if place else greenlet(feed)
        if not feeding.dead:
            feeding.switch()
        place = (place + 1) % slices
        return None if place else logits

    try:
        yield replace(side, run=run, warm_up=warm_up, slices=slices)
    finally:
        if feeding:  # the race was interrupted in the middle of a pass
            feeding.throw()
