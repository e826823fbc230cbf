"""Intervals for a ratio between runs, whose samples are not paired. All work on the logarithms of times."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from bankml.bench.statistics import CONFIDENCE, MIN_SAMPLES, Ratio, median_interval

# Keeps the pairs of samples, and the exact count of rankings, small. More are thinned evenly.
MAX_SAMPLES = 200


def ratio_of_samples(seconds_a: ArrayLike, seconds_b: ArrayLike) -> Ratio:
    """How many times as fast B is: the median ratio over all pairs, with Mann and Whitney's exact interval.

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


@cache
def pairs_outside(m: int, n: int) -> int:
    """The critical value of Mann and Whitney's U for samples of these sizes, or -1 if there is none."""
    # The rankings with each U are the coefficients of the product of (1 - q^(n + i)) / (1 - q^i).
    counts = np.zeros(m * n // 2 + 1, object)  # exact integers: floats would cancel
    counts[0] = 1
    for i in range(1, m + 1):
        counts[n + i :] = counts[n + i :] - counts[: -(n + i)]
        for start in range(i):
            counts[start::i] = counts[start::i].cumsum()
    shares = counts.cumsum() / math.comb(m + n, m)
    return int((shares <= (1 - CONFIDENCE) / 2).sum()) - 1


@cache
def t_quantile(freedom: int) -> float:
    """Student's two-sided critical value. If t = sqrt(freedom) tan x, x has density cos^(freedom - 1)."""
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(CONFIDENCE * mass[-1], mass, edges[1:]))


def _thinned(seconds: ArrayLike) -> np.ndarray:
    samples = np.asarray(seconds, np.float64)
    return samples[:: math.ceil(len(samples) / MAX_SAMPLES)]
