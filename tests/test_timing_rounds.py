"""The runner, on a simulated clock, so that nothing here depends on the machine's speed."""

from collections import Counter
from contextlib import contextmanager
from itertools import cycle, pairwise
from types import SimpleNamespace

import numpy as np
import pytest

from bankml.bench import machine
from bankml.bench.refereeing import Between, run_refereed
from bankml.bench.statistics import paired_ratio
from bankml.bench.validity import is_disturbed
from bankml.timing import Contender, Pace, interleave, rounds, turns
from bankml.timing.pace import LOOKS


class Clock:
    """`stolen` says whether a hypervisor has half the core at a given time."""

    def __init__(self):
        self.now, self.steal, self.log = 0.0, 0.0, []
        self.stolen = lambda now: False
        self.drift = lambda now: 1

    def side(self, label, seconds, slices=1, noise=0, **fields):
        rng, places = np.random.default_rng(list(label.encode())), cycle(range(slices))

        def run(threads):
            taken = seconds * self.drift(self.now) * rng.lognormal(0, noise)
            lost = taken * self.stolen(self.now)
            self.now, self.steal = self.now + taken + lost, self.steal + lost
            self.log.append((label, next(places)))
            return len(self.log)

        return Contender(label, run, slices=slices, **fields)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    time = SimpleNamespace(perf_counter=lambda: clock.now, perf_counter_ns=lambda: round(clock.now * 1e9))
    for module in "timing.rounds", "timing.turns", "bench.refereeing":
        monkeypatch.setattr(f"bankml.{module}.time", time)
    monkeypatch.setattr(machine, "usage", lambda _: machine.Usage(clock.now, 0, clock.steal))
    return clock


def race(sides, pace, **between):
    samples, conditions = run_refereed(sides, 1, pace, Between(**between))
    return [[sample.ns for sample in own] for own in samples], conditions


def test_rivals_take_each_slice_in_turn_in_a_balanced_order(clock):
    samples = interleave([clock.side(name, 0.001, slices=4) for name in "abc"], 1, Pace(rounds=100))
    cells = [clock.log[start : start + 3] for start in range(0, len(clock.log), 3)]
    assert [{place for _, place in cell} for cell in cells] == [{0}, {1}, {2}, {3}] * 101
    orders = ["".join(name for name, _ in cell) for cell in cells]
    assert orders[1::2] == [order[::-1] for order in orders[::2]]
    assert len(Counter(pair for order in orders for pair in pairwise(order))) == 6
    assert {sample.ns for own in samples for sample in own} == {4_000_000}
    assert min(sample.result for own in samples for sample in own) > 12  # the first sweep is not kept


def test_slices_see_through_drift_that_whole_passes_do_not(clock):
    clock.drift = lambda now: 1 + 0.3 * np.sin(7 * now)
    ratios = {}
    for slices in 1, 100:
        sides = [clock.side(name, seconds / slices, slices) for name, seconds in (("a", 0.3), ("b", 0.309))]
        ratios[slices] = paired_ratio(*race(sides, Pace(rounds=14))[0])
    assert ratios[1].half_width > 0.05
    assert ratios[100].half_width < 0.005
    assert ratios[100].median == pytest.approx(1 / 1.03, abs=0.003)


@pytest.mark.parametrize(("noise", "count"), [(0.001, LOOKS[0]), (1, LOOKS[-1])])
def test_it_stops_at_its_precision_or_else_at_its_time_limit(clock, noise, count):
    (a, b), _ = race([clock.side(name, 0.005, noise=noise) for name in "ab"], Pace(30, 0.002))
    assert len(a) == len(b) == count
    assert (paired_ratio(a, b).half_width <= 0.002) == (count < LOOKS[-1])
    assert clock.now < 33 * count / LOOKS[-1]


def test_every_pair_of_rivals_must_be_precise_and_no_bound_need_be(clock):
    steady = [clock.side(name, 0.005) for name in "ab"]
    for is_rival in True, False:
        noisy = clock.side("c", 0.005, noise=1, is_rival=is_rival)
        assert (len(race([*steady, noisy], Pace(10, 0.001))[0][0]) > LOOKS[0]) == is_rival


def test_the_floor_and_a_slow_rival_leave_the_time_to_the_others(clock):
    sides = [clock.side("fast", 0.001), clock.side("slow", 0.02), clock.side("floor", 0.01, is_rival=False)]
    times, _ = race(sides, Pace(10))
    calls = Counter(label for label, _ in clock.log)
    assert calls["floor"] == 1 + len(times[0])
    assert calls["fast"] > 12 * calls["slow"]
    assert [set(own) for own in times] == [{1_000_000}, {20_000_000}, {10_000_000}]


@pytest.mark.parametrize(("seconds", "count"), [(0.5, 14), (2, 8), (10, 6), (24, 5), (50, 2), (500, 1)])
def test_only_the_cutoff_leaves_too_few_rounds_for_an_interval(clock, seconds, count):
    assert len(interleave([clock.side("a", seconds)], 1, Pace(20, cutoff_seconds=120))[0]) == count
    assert len(interleave([clock.side("a", seconds)], 1, Pace(20))[0]) == max(6, count)


@pytest.mark.parametrize(("warmed", "first"), [(False, 2), (True, 1)])
def test_a_long_first_sweep_is_kept_if_the_contenders_were_warm(clock, warmed, first):
    (samples,) = interleave([clock.side("a", 5)], 1, Pace(rounds=3), warmed=warmed)
    assert [sample.result for sample in samples] == [first, first + 1, first + 2]


def test_a_burst_of_stolen_time_costs_only_the_slices_that_it_hit(clock):
    clock.stolen = lambda now: 9 < now < 12 or 23 < now < 25
    times, conditions = race([clock.side(name, 0.1, slices=20) for name in "ab"], Pace(rounds=6))
    assert set(times[0] + times[1]) == {2 * 10**9}
    assert 5 <= conditions.discarded_seconds < 6.5
    assert not is_disturbed(conditions, 1)
    assert clock.now < 28 + 8 + 2.6  # seven sweeps, two more, and the time that was stolen


def test_theft_that_never_ends_makes_the_race_invalid_and_not_endless(clock):
    clock.stolen = lambda now: True
    times, conditions = race([clock.side(name, 0.01) for name in "ab"], Pace(10, 0.01))
    assert len(times[0]) >= 6
    assert is_disturbed(conditions, 1)
    assert clock.now < 12


def test_a_peer_is_outside_the_time_limit(clock):
    def launch():
        clock.now += 5

    assert len(race([clock.side("a", 0.01)], Pace(4), peers=launch)[0][0]) == LOOKS[-1]


def test_it_waits_for_other_workers_and_charges_neither_that_nor_a_warm_up(clock, monkeypatch):
    def spend(what):
        clock.now += 0.0007
        clock.log.append((what, None))

    @contextmanager
    def other_workers(threads):
        yield

    monkeypatch.setattr(rounds, "wait_for_idle_workers", lambda: spend("wait"))
    monkeypatch.setattr(turns, "_WARM_UP_SECONDS", 0.001)
    sides = [clock.side(name, 0.001, warm_up=lambda _: spend("warm")) for name in "ab"]
    sides.append(clock.side("g", 0.001, warm_up=lambda _: spend("warm"), turn=other_workers))
    samples = interleave(sides, 2, Pace(rounds=40))
    story = " ".join(what for what, _ in clock.log)
    assert {sample.ns for own in samples for sample in own} == {1_000_000}
    assert story.count("wait warm warm g") == story.count("g wait") + story.endswith("g") == 41
    assert "a warm b" in story
