"""Logits against llama.cpp's, to rounding, for the models that cannot have its bits."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from bankml.bench.logits import SHIFT, SPREAD_FACTOR
from bankml.engine import Engine, Session
from bankml.gate.bits import relative_errors
from bankml.gate.checks import FAMILY_SOURCES, Check, Outcome, Setup, each_engine, llama_beside, random_ids
from bankml.gate.generation_rows import story_ids
from bankml.gate.records import Tally
from bankml.reference.llama import LlamaCpp

# Two batches, a short one and lone tokens: far past each window, and round its ring.
_FEEDS = 660, 5, *[1] * 35
_TOKENS, _STRETCH, _TRACED = sum(_FEEDS), 20, 256
# Of the logits' length. The f16 cache and ggml's table of GELU move them by up to a fifth of this.
_CLOSE = 0.005
_MOST_UNEVEN = 3  # times an even share of the tokens, for one expert

# Activations are rounded to 8 bits, and one that goes the other way grows from layer to layer.
_CLOSE_WHEN_QUANTISED = 0.1
_UNRELATED = 0.9  # zeros are off by 1
_LAST_FEEDS, _LONGEST_WINDOW = (24, *[1] * 8), 1024


def _logits(side: Session | LlamaCpp, ids: list[int], feeds: Sequence[int]) -> np.ndarray:
    return np.vstack([side.feed(part, every=True) for part in np.split(np.array(ids), np.cumsum(feeds)[:-1])])


def _spread(engine: Engine, ids: list[int]) -> Iterator[Outcome]:
    """A router that always chose the same few would leave the other experts untried."""
    if experts := engine.model.decoder.config.experts:
        nodes = (node for node, _ in engine.session().trace(ids, every=True))
        for layer, routes in {node.layer: node.output_routes for node in nodes if node.output_routes}.items():
            shares = np.bincount(routes.chosen.ravel(), minlength=experts.count) / routes.chosen.size
            is_even = shares.min() > 0 and shares.max() * experts.count < _MOST_UNEVEN
            yield f"the spread of layer {layer}'s choices", is_even


def _at_f32(engine: Engine) -> Iterator[Outcome]:
    ids = random_ids(engine, _TOKENS)
    with llama_beside(engine, _TOKENS) as llama:
        errors = relative_errors(_logits(engine.session(), ids, _FEEDS), _logits(llama, ids, _FEEDS))
    # Where two experts nearly tie, each side may rightly choose another, which also moves the next tokens.
    allowed = _STRETCH // 4 if engine.model.decoder.config.experts else 0
    for number, stretch in enumerate(errors.reshape(-1, _STRETCH)):
        name = f"{_STRETCH} tokens from {number * _STRETCH}, off by up to {stretch.max():.2%}"
        yield name, np.isfinite(stretch).all() and (stretch >= _CLOSE).sum() <= allowed
    yield from _spread(engine, ids[:_TRACED])


def _family(sources: Sequence[str], setup: Setup) -> Iterator[Tally]:
    return each_engine(setup, map(setup.open, sources), _at_f32, "fast")


def _as_it_is(engine: Engine) -> Iterator[Outcome]:
    window = engine.model.decoder.config.window
    before = _STRETCH + (min(window.size, _LONGEST_WINDOW) if window else 0)
    ids = story_ids(engine, 0, before + sum(_LAST_FEEDS))

    def logits(side: Session | LlamaCpp) -> np.ndarray:
        side.feed(ids[:before])
        return _logits(side, ids[before:], _LAST_FEEDS)

    with llama_beside(engine, len(ids) + SHIFT) as llama:
        expected, limit = logits(llama), _CLOSE_WHEN_QUANTISED
        parts = np.split(relative_errors(logits(engine.session()), expected), _LAST_FEEDS[:1])
        # In a deep mixture, rounding tips some choice of experts for most tokens, in llama.cpp too.
        if max(map(np.median, parts)) >= limit:
            llama.reset(SHIFT)
            own = float(np.median(relative_errors(logits(llama), expected)))
            limit = max(limit, min(SPREAD_FACTOR * own, _UNRELATED))
    for name, errors in zip(("a batch", "lone tokens"), parts, strict=True):
        yield (
            f"{name}, off by {np.median(errors):.1%} where {limit:.1%} is allowed",
            np.median(errors) < limit,
        )


CHECKS = (
    *(
        Check(
            f"{family} logits",
            f"at F32, the logits of {_TOKENS} tokens are within {_CLOSE:.1%} of llama.cpp's",
            _TOKENS // _STRETCH,
            partial(_family, sources),
        )
        for family, sources in FAMILY_SOURCES.items()
    ),
    Check(
        "fast logits",
        f"on the fast kernels, the model's median token has logits within {_CLOSE_WHEN_QUANTISED:.0%} of "
        "llama.cpp's, or twice as far as rounding moves its own",
        2,
        lambda setup: each_engine(setup, [setup.model], _as_it_is, "fast"),
    ),
)
