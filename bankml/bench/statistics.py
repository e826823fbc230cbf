"""Summaries of timing samples. Each is a function of the samples alone, so a stored run re-renders alike."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

CONFIDENCE = 0.95
MIN_SAMPLES = 5  # for an interval
# From six rounds on, an interval assumes nothing of the shape of the noise.
ROUND_COUNTS = (6, 9, 15, 25)
TOO_FEW_ROUNDS = "too few rounds"
# Five samples all fall on a given side of the median 1 time in 32, so their range covers only 93.75%.
# With a single peak, the density falls away on one side. There, adding w of the range's width rescues all
# but (1 + w) ** -4 of the misses, and 1/32 + (1 + w) ** -4 / 32 is 5% at w = 0.1362.
_WIDENING_OF_FIVE = 0.137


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


def paired_ratio(baseline_seconds: ArrayLike, seconds: ArrayLike) -> Ratio:
    """How many times as fast as the baseline. Sample `i` of each side comes from the same round."""
    return median_interval(np.asarray(baseline_seconds, np.float64) / np.asarray(seconds, np.float64))


def median_interval(samples: ArrayLike) -> Ratio:
    """The median of positive samples, between the two order statistics that the sign test gives."""
    ordered = np.sort(np.asarray(samples, np.float64))
    median, count = float(np.median(ordered)), len(ordered)
    if count < MIN_SAMPLES:
        return Ratio(median, np.nan, np.nan)
    if count == MIN_SAMPLES:
        margin = (ordered[-1] / ordered[0]) ** _WIDENING_OF_FIVE
        return Ratio(median, float(ordered[0] / margin), float(ordered[-1] * margin))
    outside = _samples_outside(count)
    return Ratio(median, float(ordered[outside]), float(ordered[-1 - outside]))


@cache
def _samples_outside(count: int) -> int:
    """How many can be left out at each end. The number that falls below the median is binomial."""
    outside, ways, tail = -1, 1, 1
    while tail / 2**count <= (1 - CONFIDENCE) / 2:
        outside += 1
        ways = ways * (count - outside) // (outside + 1)
        tail += ways
    return outside
