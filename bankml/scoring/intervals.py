"""95% intervals for the mean of per-token scores, by batch means.

Neighbouring tokens share a subject and a context, so an interval that took them as independent would be too
narrow. Long runs of them are nearly independent.
"""

import math
from typing import NamedTuple

import numpy as np

RUNS = 10
_STUDENT_T = 2.262  # the 97.5th percentile at RUNS - 1 degrees of freedom
_NORMAL = 1.96


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def mean_of(scores: np.ndarray) -> Estimate:
    means = [run.mean() for run in np.array_split(scores, RUNS)]
    mean, margin = float(scores.mean()), _STUDENT_T * float(np.std(means, ddof=1)) / math.sqrt(RUNS)
    return Estimate(mean, mean - margin, mean + margin)


def skewed_mean_of(scores: np.ndarray) -> Estimate:
    """Of scores such as KL divergence, which are never negative and owe much of their mean to a few tokens.

    A text without those tokens has both a low mean and a small spread, so the interval reaches further up.
    By simulation, this much covers 95% of log-normal scores up to a sigma of 2, from 20 tokens on.
    """
    mean, low, high = mean_of(scores)
    share = (high - mean) / mean if mean > 0 else 0.0
    return Estimate(mean, max(0.0, low), mean * math.exp(share + 2 * share**2))


def geometric_mean_of(logarithms: np.ndarray) -> Estimate:
    with np.errstate(over="ignore"):
        return Estimate(*np.exp(mean_of(logarithms)).tolist())


def rate_of(hits: np.ndarray) -> Estimate:
    """Never narrower than Wilson's interval, since runs without a miss have no spread to go by."""
    rate, low, high = mean_of(hits)
    weight = _NORMAL**2 / len(hits)
    centre = (rate + weight / 2) / (1 + weight)
    margin = math.sqrt(weight * rate * (1 - rate) + weight**2 / 4) / (1 + weight)
    return Estimate(rate, max(0.0, min(low, centre - margin)), min(1.0, max(high, centre + margin)))
