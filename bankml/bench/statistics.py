"""Summaries and 95% intervals. Each is a function of the samples alone, so a stored run re-renders alike.

SciPy is imported where it is used: that is slow, and checking a kernel imports this module.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

CONFIDENCE = 0.95
MIN_SAMPLES = 5  # for an interval
TOO_FEW_ROUNDS = "too few rounds"
# Five samples all fall on a given side of the median 1 time in 32, so their range covers only 93.75%.
# With a single peak, the density falls away on one side. There, adding w of the range's width rescues all
# but (1 + w) ** -4 of the misses, and 1/32 + (1 + w) ** -4 / 32 is 5% at w = 0.1362.
_WIDENING_OF_FIVE = 0.137
_TAIL = (1 - CONFIDENCE) / 2
# Keeps the pairs of samples, and the exact count of rankings, small. More are thinned evenly.
_MAX_SAMPLES = 200
_BATCHES = 10


@dataclass(frozen=True)
class Ratio:
    """`low` and `high` are NaN if there were too few rounds for an interval."""

    median: float
    low: float
    high: float

    @property
    def half_width(self) -> float:
        """As a share of the median."""
        return (self.high - self.low) / 2 / self.median

    @property
    def verdict(self) -> str:
        if np.isnan(self.low):
            return TOO_FEW_ROUNDS
        if self.low > 1:
            return "faster"
        return "slower" if self.high < 1 else "no difference"


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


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


def ratio_of_samples(seconds_a: ArrayLike, seconds_b: ArrayLike) -> Ratio:
    """B's speed over A's, unpaired: the median ratio over all pairs, with Mann and Whitney's exact interval.

    Timings are few and have long tails. A bootstrap of five medians covers too little, and one slow pass
    would drag a mean. That interval takes both sides to be equally noisy, so it is widened to hold each
    side's own interval too, which is all that matters when the other side is steady.

    With too few samples for any interval, it runs from 0 to infinity.
    """
    a, b = _thinned(seconds_a), _thinned(seconds_b)
    ratios = np.sort(np.divide.outer(a, b), axis=None)
    median = float(np.exp(np.median(np.log(ratios))))
    if min(len(a), len(b)) < MIN_SAMPLES:
        return Ratio(median, 0, math.inf)
    outside, own_a, own_b = pairs_outside(len(a), len(b)), median_interval(a), median_interval(b)
    low = min(ratios[outside], own_a.low / own_b.median, own_a.median / own_b.high)
    high = max(ratios[-1 - outside], own_a.high / own_b.median, own_a.median / own_b.low)
    return Ratio(median, float(low), float(high))


def ratio_of_runs(runs_a: Sequence[ArrayLike], runs_b: Sequence[ArrayLike]) -> Ratio:
    """The same from three runs or more, each counted once by its median, so that drift widens the interval.

    The interval is Banerjee's: each side's Student margin, added in quadrature. Welch's is narrower, but
    covers too little when a side has few runs. A lone run is taken to vary as the other side's runs do.
    """
    a, b = (np.log([np.median(np.asarray(run)) for run in runs]) for runs in (runs_a, runs_b))

    def margin_of(side: np.ndarray) -> float:
        spread = side if len(side) > 1 else max(a, b, key=len)
        return t_quantile(len(spread) - 1) * float(spread.std(ddof=1)) / math.sqrt(len(side))

    middle, margin = a.mean() - b.mean(), math.hypot(margin_of(a), margin_of(b))
    return Ratio(*np.exp([middle, middle - margin, middle + margin]).tolist())


def mean_of(scores: np.ndarray) -> Estimate:
    """Of per-token scores, by batch means.

    Neighbouring tokens share a subject and a context, so an interval that took them as independent would be
    too narrow. Long batches of them are nearly independent.
    """
    means = [batch.mean() for batch in np.array_split(scores, _BATCHES)]
    margin = t_quantile(_BATCHES - 1) * float(np.std(means, ddof=1)) / math.sqrt(_BATCHES)
    mean = float(scores.mean())
    return Estimate(mean, mean - margin, mean + margin)


def skewed_mean_of(scores: np.ndarray) -> Estimate:
    """Of scores such as KL divergence, which are never negative and owe much of their mean to a few tokens.

    A text without those tokens has both a low mean and a small spread, so the interval reaches further up.
    By simulation, this much covers 95% of log-normal scores up to a sigma of 2, from 20 tokens on.
    """
    mean, low, high = mean_of(scores)
    share = (high - mean) / mean if mean > 0 else 0.0
    return Estimate(mean, max(0.0, low), mean * math.exp(share + 2 * share**2))


def ratio_of_means(scores: np.ndarray, others: np.ndarray) -> Estimate:
    """Of two sides' scores of the same tokens, by the delta method on its logarithm."""
    if not (scores.mean() > 0 and others.mean() > 0):
        return Estimate(np.nan, np.nan, np.nan)
    ratio, gap = (
        float(scores.mean() / others.mean()),
        mean_of(scores / scores.mean() - others / others.mean()),
    )
    return Estimate(ratio, ratio * math.exp(gap.low), ratio * math.exp(gap.high))


def geometric_mean_of(logarithms: np.ndarray) -> Estimate:
    with np.errstate(over="ignore"):
        return Estimate(*np.exp(mean_of(logarithms)).tolist())


def rate_of(hits: np.ndarray) -> Estimate:
    """Never narrower than Wilson's interval, since batches without a miss have no spread to go by."""
    from scipy import stats

    rate, low, high = mean_of(hits)
    wilson = stats.binomtest(int(hits.sum()), len(hits)).proportion_ci(CONFIDENCE, "wilson")
    return Estimate(rate, max(0.0, min(low, float(wilson.low))), min(1.0, max(high, float(wilson.high))))


def exceeds_rate(hits: int, trials: int, rate: float) -> bool:
    """Whether so many are more than chance would give at that rate."""
    from scipy import stats

    return bool(stats.binomtest(hits, trials, rate, alternative="greater").pvalue < 1 - CONFIDENCE)


@cache
def t_quantile(freedom: int) -> float:
    """Student's two-sided critical value."""
    from scipy import stats

    return float(stats.t.isf(_TAIL, freedom))


@cache
def pairs_outside(m: int, n: int) -> int:
    """The critical value of Mann and Whitney's U for samples of these sizes, or -1 if there is none."""
    from scipy import stats

    def p_value(u: int) -> float:
        wins = np.clip(u - n * np.arange(m), 0, n)  # of each of one side's samples, over 0 to n - 1
        return float(stats.mannwhitneyu(wins - 0.5, np.arange(n), alternative="less", method="exact").pvalue)

    return bisect_right(range(m * n // 2 + 1), _TAIL, key=p_value) - 1


@cache
def _samples_outside(count: int) -> int:
    """How many can be left out at each end. The number that falls below the median is binomial."""
    from scipy import stats

    return int(stats.binom.ppf(_TAIL, count, 0.5)) - 1


def _thinned(seconds: ArrayLike) -> np.ndarray:
    samples = np.asarray(seconds, np.float64)
    return samples[:: math.ceil(len(samples) / _MAX_SAMPLES)]
