"""Summaries of timing samples. Each is a function of the samples alone, so a stored run re-renders alike."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

CONFIDENCE = 0.95
# A bootstrapped median can only land on a sample, so its interval's true coverage jumps with the count:
# 94% to 96% at these counts, but 88% at seven.
ROUND_COUNTS = (5, 9, 15, 25)
TOO_FEW_ROUNDS = "too few rounds"
_RESAMPLES = 4000


@dataclass(frozen=True)
class Ratio:
    """`low` and `high` are NaN if there were too few rounds for an interval."""

    median: float
    low: float
    high: float

    @property
    def verdict(self) -> str:
        if np.isnan(self.low):
            return TOO_FEW_ROUNDS
        if self.low > 1:
            return "faster"
        return "slower" if self.high < 1 else "no difference"


def p95(samples: ArrayLike) -> float:
    """By nearest rank: the smallest sample with at least 95% of them at or below it."""
    return float(np.percentile(np.asarray(samples), 95, method="inverted_cdf"))


def paired_ratio(baseline_seconds: ArrayLike, seconds: ArrayLike, seed: int = 0) -> Ratio:
    """How many times as fast as the baseline. Sample `i` of each side comes from the same round."""
    ratios = np.asarray(baseline_seconds, np.float64) / np.asarray(seconds, np.float64)
    if len(ratios) < ROUND_COUNTS[0]:
        return Ratio(float(np.median(ratios)), np.nan, np.nan)
    resampled = np.random.default_rng(seed).choice(ratios, (_RESAMPLES, len(ratios)))
    tail = (1 - CONFIDENCE) / 2
    low, high = np.quantile(np.median(resampled, axis=1), [tail, 1 - tail])
    return Ratio(float(np.median(ratios)), float(low), float(high))
