"""The interval of a paired ratio covers what it says at every count of rounds."""

import math

import numpy as np
import pytest

from bankml.bench.options import MAX_ROUNDS
from bankml.bench.statistics import paired_ratio
from bankml.timing.pace import FEWEST_ROUNDS, LOOKS


def coverage(rounds, low_rank, high_rank):
    """Of the median, for any continuous noise: the number of samples below it is binomial."""
    return sum(math.comb(rounds, below) for below in range(low_rank, high_rank)) / 2**rounds


def test_from_six_rounds_it_is_the_narrowest_that_covers_any_noise():
    assert FEWEST_ROUNDS >= 6
    for rounds in (*range(6, MAX_ROUNDS + 1), 2000):
        ratio = paired_ratio(np.random.default_rng(rounds).permutation(rounds) + 1, 1)
        low, high = math.ceil(ratio.low), math.floor(ratio.high)
        assert coverage(rounds, low, high) >= 0.95 > coverage(rounds, low + 1, high - 1), rounds


def test_whichever_look_a_race_stops_at_its_interval_covers_the_median():
    chances = np.ones(1)  # of each number of rounds below the median, with no interval so far missing it
    for rounds in range(1, LOOKS[-1] + 1):
        chances = np.convolve(chances, [0.5, 0.5])
        if rounds in LOOKS:
            ratio = paired_ratio(np.arange(rounds) + 1, 1)
            chances[: math.ceil(ratio.low)] = chances[math.floor(ratio.high) :] = 0
    assert 0.95 <= chances.sum() < 0.96


# The logarithm of a round's ratio, whose median is 0.
NOISE = {
    "normal": lambda rng, shape: rng.normal(0, 0.05, shape),
    "uniform": lambda rng, shape: rng.uniform(-0.1, 0.1, shape),
    "long tails": lambda rng, shape: 0.01 * rng.standard_t(2, shape),
    "skewed": lambda rng, shape: 0.05 * (rng.exponential(1, shape) - math.log(2)),
    # The worst with one peak: flat up to just past the median, and the rest in a spike there.
    "spike": lambda rng, shape: np.minimum(rng.uniform(-0.1, 0.1, shape), 1e-6),
}


@pytest.mark.parametrize("noise", NOISE)
@pytest.mark.parametrize("rounds", [5, 7])
def test_simulated_rounds_are_covered(rounds, noise):
    trials = 10_000  # so the standard error is 0.002
    samples = np.exp(NOISE[noise](np.random.default_rng(0), (trials, rounds)))
    covered = sum(paired_ratio(2 * ratios, 2).verdict == "no difference" for ratios in samples)
    assert covered / trials > 0.945


def test_swapping_five_rounds_inverts_the_interval():
    a, b = np.random.default_rng(0).lognormal(0, 0.1, (2, 5))
    there, back = paired_ratio(a, b), paired_ratio(b, a)
    assert (there.low * back.high, there.high * back.low) == pytest.approx((1, 1))
