"""Tells a whole model that is wrong from one that only rounds otherwise than llama.cpp.

One row of logits cannot: on a model that quantisation has wrecked, rounding alone moves them far.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bankml.bench.races import agreement
from bankml.bench.records import Agreement, Section
from bankml.bench.whole_contenders import ModelContender
from bankml.engine import Session
from bankml.reference.llama import LlamaCpp

# On SmolLM2-135M at Q4_0, right kernels reach 0.06 and W4A32 0.27. Zeros give 1, and unrelated logits 0.9.
MAX_ERROR = 0.5
_RETRIALS = 2
SPREAD_FACTOR = 2
SHIFT = 7  # attention sees only the distances between positions, so a shift changes nothing but rounding


@dataclass(frozen=True)
class Work:
    """From an empty cache, a prompt and then single tokens."""

    section: Section
    prompt: int
    decoded: int
    ids: Callable[[int, int], list[int]]  # from a seed and a count

    def logits(self, session: Session | LlamaCpp, seed: int, origin: int = 0) -> np.ndarray:
        """After the last token. Only llama.cpp can start at another `origin`."""
        ids = self.ids(seed, self.prompt + self.decoded)
        session.reset(origin) if isinstance(session, LlamaCpp) else session.reset()
        for feed in (ids[: self.prompt], *([token] for token in ids[self.prompt :])):
            logits = session.feed(feed)
        return logits


def error(logits: np.ndarray, expected: np.ndarray) -> float:
    """The RMS difference over the RMS expected, each less its mean, which changes no probability."""
    if not (np.isfinite(logits).all() and np.isfinite(expected).all()):
        return np.inf
    return float(np.std(logits.astype(np.float64) - expected) / (np.std(expected, dtype=np.float64) or 1))


def judged(
    work: Work, sides: Sequence[ModelContender], logits: Sequence[np.ndarray]
) -> dict[str, Agreement | str]:
    """By label, the agreement with the last side, llama.cpp, or why the comparison says nothing.

    `logits` are what `work` gave each side. Any that are far off are tried again on other tokens, which
    overwrites the caches.
    """
    (*ours, llama), expected = sides, logits[-1]
    if not np.isfinite(expected).all():
        return dict.fromkeys((side.label for side in ours), "llama.cpp's logits are not finite on this model")
    errors = {side.label: error(own, expected) for side, own in zip(ours, logits, strict=False)}
    suspects = [side for side in ours if MAX_ERROR < errors[side.label] < np.inf]
    medians, spread = _retried(work, suspects, errors, llama) if suspects else ({}, 0.0)
    results: dict[str, Agreement | str] = {}
    for side, own in zip(ours, logits, strict=False):
        typical = medians.get(side.label, errors[side.label])
        if MAX_ERROR < typical < np.inf and typical <= SPREAD_FACTOR * spread:
            results[side.label] = "rounding alone moves llama.cpp's own logits about as far on this model"
        elif MAX_ERROR < typical < np.inf and side.coarse:
            results[side.label] = "the logits are far apart, but W4A32's coarser activations may explain that"
        else:
            results[side.label] = agreement(own, expected).judged(work.section, typical > MAX_ERROR)
    return results


def _retried(
    work: Work, suspects: Sequence[ModelContender], errors: dict[str, float], llama: ModelContender
) -> tuple[dict[str, float], float]:
    """Each suspect's median error, and the most that llama.cpp differed from itself."""
    trials, spread = {side.label: [errors[side.label]] for side in suspects}, 0.0
    for seed in range(1, 1 + _RETRIALS):
        shifted, expected = (work.logits(llama.session, seed, origin) for origin in (SHIFT, 0))
        spread = max(spread, error(shifted, expected))
        for side in suspects:
            trials[side.label].append(error(work.logits(side.session, seed), expected))
    return {label: float(np.median(own)) for label, own in trials.items()}, spread
