"""The intervals between runs, against printed tables, brute force and seeded simulations."""

import math
from itertools import combinations

import numpy as np
import pytest

from bankml.bench.statistics import pairs_outside, ratio_of_runs, ratio_of_samples, t_quantile

TRIALS = 1500


def timings(rng, count, slowdown=1.0, noise=0.02, drift=0.0):
    """Synthetic: log-normal noise, and one pass in twenty interrupted."""
    interrupted = 1 + (rng.random(count) < 0.05) * rng.exponential(0.5, count)
    return slowdown * rng.lognormal(0, drift) * rng.lognormal(0, noise, count) * interrupted


def share(verdict, trial):
    rng = np.random.default_rng(0)
    return np.mean([trial(rng).verdict == verdict for _ in range(TRIALS)])


def test_critical_values_are_those_of_the_tables():
    sizes = {(3, 3): -1, (4, 4): 0, (5, 5): 2, (5, 9): 7, (9, 9): 17, (15, 15): 64, (20, 20): 127, (1, 39): 0}
    assert {size: pairs_outside(*size) for size in sizes} == sizes
    for freedom, value in {1: 12.706, 2: 4.303, 4: 2.776, 10: 2.228, 30: 2.042, 1000: 1.962}.items():
        assert t_quantile(freedom) == pytest.approx(value, abs=1e-3)


@pytest.mark.parametrize(("m", "n"), [(5, 5), (5, 8)])
def test_over_every_ranking_the_interval_misses_at_most_one_time_in_twenty(m, n):
    times = {2**rank for rank in range(m + n)}
    verdicts = [ratio_of_samples(a, [*times - {*a}]).verdict for a in combinations(times, m)]
    assert 0.01 < 1 - verdicts.count("no difference") / len(verdicts) <= 0.05
    assert verdicts.count("faster") == verdicts.count("slower")


@pytest.mark.parametrize(("m", "n"), [(5, 5), (9, 9), (25, 25), (5, 25)])
def test_like_against_like_is_no_difference_at_the_stated_rate(m, n):
    assert (
        0.935 < share("no difference", lambda rng: ratio_of_samples(timings(rng, m), timings(rng, n))) < 0.995
    )


@pytest.mark.parametrize(("count", "least"), [(5, 0.7), (9, 0.93), (25, 0.999)])
def test_a_slowdown_of_a_tenth_is_caught(count, least):
    assert (
        share("slower", lambda rng: ratio_of_samples(timings(rng, count), timings(rng, count, 1.1))) > least
    )


@pytest.mark.parametrize(("m", "n"), [(4, 4), (5, 5), (5, 25), (6, 25), (9, 9), (9, 25), (25, 25)])
@pytest.mark.parametrize("noise", [0.001, 0.02, 0.04])
def test_a_noisy_run_against_a_steadier_one_keeps_the_stated_rate(m, n, noise):
    def trial(rng):
        return ratio_of_samples(rng.lognormal(0, 0.08, m), rng.lognormal(0, noise, n))

    assert share("no difference", trial) > 0.935


@pytest.mark.parametrize(("m", "n"), [(2, 2), (2, 6), (3, 3), (3, 10)])
@pytest.mark.parametrize("drift", [0.005, 0.03])
def test_a_few_drifting_runs_against_steadier_ones_keep_the_stated_rate(m, n, drift):
    def trial(rng):
        return ratio_of_runs(rng.lognormal(0, 0.05, (m, 1)), rng.lognormal(0, drift, (n, 1)))

    assert share("no difference", trial) > 0.935


def drifting(rng, runs, slowdown=1.0):
    return [timings(rng, 15, slowdown, drift=0.02) for _ in range(runs)]


def test_drift_fools_a_single_run():
    assert share("no difference", lambda rng: ratio_of_samples(*drifting(rng, 2))) < 0.6


@pytest.mark.parametrize(("m", "n"), [(3, 3), (5, 5), (6, 1), (1, 2)])
def test_repeated_runs_keep_the_stated_rate_under_drift(m, n):
    assert (
        0.935 < share("no difference", lambda rng: ratio_of_runs(drifting(rng, m), drifting(rng, n))) < 0.995
    )


def test_repeated_runs_catch_a_slowdown_of_a_tenth_under_drift():
    assert share("slower", lambda rng: ratio_of_runs(drifting(rng, 5), drifting(rng, 5, 1.1))) > 0.99


def test_swapping_the_sides_inverts_the_ratio():
    rng = np.random.default_rng(1)
    for ratio, a, b in (
        (ratio_of_samples, timings(rng, 6), timings(rng, 9, 2)),
        (ratio_of_runs, drifting(rng, 2), drifting(rng, 4, 2)),
    ):
        there, back = ratio(a, b), ratio(b, a)
        assert there.low < there.median < there.high
        assert there.median == pytest.approx(0.5, rel=0.06)
        assert (there.median * back.median, there.low * back.high) == pytest.approx((1, 1))


def test_too_few_samples_bound_nothing_and_very_many_are_thinned():
    few = ratio_of_samples([2, 2, 2], [1, 1, 1])
    assert (few.median, few.low, few.high) == (pytest.approx(2), 0, math.inf)
    rng = np.random.default_rng(2)
    many = ratio_of_samples(timings(rng, 10**6), timings(rng, 10**6, 1.1))
    assert 0.89 < many.low < many.high < 0.93
    assert ratio_of_runs([[1], [1]], [[1], [1]]).verdict == "no difference"
