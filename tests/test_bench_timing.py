import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from bankml import timing
from bankml.bench import machine
from bankml.bench.races import agreement
from bankml.bench.records import Agreement, Conditions
from bankml.bench.statistics import p95, paired_ratio
from bankml.bench.validity import invalid_reasons
from bankml.timing import ROUND_COUNTS, Contender, interleave, round_count, workers_apart
from support.bench import made_up_record


@pytest.mark.parametrize(("count", "rank"), [(1, 1), (5, 5), (20, 19), (21, 20), (100, 95)])
def test_p95_is_by_nearest_rank(count, rank):
    assert p95(np.random.default_rng(0).permutation(count) + 1) == rank


def test_pairing_finds_a_small_slowdown_under_large_drift():
    rng = np.random.default_rng(0)
    baseline, other = rng.uniform(1, 3, 15) * rng.lognormal(0, 0.01, (2, 15))
    ratio = paired_ratio(baseline, 1.1 * other)
    assert ratio.verdict == "slower"
    assert ratio.low < 1 / 1.1 < ratio.high
    assert paired_ratio(1.1 * other, baseline).verdict == "faster"
    assert paired_ratio(baseline, 1.1 * other) == ratio


def test_the_order_rotates_and_the_first_round_is_not_kept():
    calls = []
    contenders = [Contender(name, lambda _, name=name: calls.append(name) or len(calls)) for name in "abc"]
    samples = interleave(contenders, 1, budget_seconds=0, pause_seconds=0)
    assert "".join(calls) == "abc" + "abcbcacab" * 2
    assert [sample.result for sample in samples[0]] == [4, 9, 11, 13, 18, 20]


@pytest.mark.parametrize(("warmed", "first"), [(False, [3, 4]), (True, [1, 2])])
def test_a_long_first_round_is_kept_if_the_contenders_were_warm(monkeypatch, warmed, first):
    monkeypatch.setattr(timing, "_LONG_ROUND_SECONDS", 0)
    calls, heard = [], []
    contenders = [Contender("a", lambda _: calls.append(0) or len(calls))] * 2
    samples = interleave(contenders, 1, 0, 0, heard.append, counts=(3,), warmed=warmed)
    assert [own[0].result for own in samples] == first
    assert len(samples[0]) == len(samples[1]) == len(heard) == 3


@pytest.mark.parametrize(("seconds", "rounds"), [(0.1, 25), (2, 9), (10, 6), (24, 5), (50, 2), (500, 1)])
def test_only_the_limit_cuts_rounds_below_what_an_interval_needs(seconds, rounds):
    assert round_count(seconds, budget_seconds=20, limit_seconds=120) == rounds
    assert round_count(seconds, budget_seconds=20) == max(6, rounds)


def test_too_few_rounds_get_no_interval():
    ratio = paired_ratio([4, 4, 4, 4], [2, 2, 2, 2])
    assert (ratio.median, ratio.verdict) == (2, "too few rounds")
    assert np.isnan([ratio.low, ratio.high]).all()


def test_a_larger_budget_buys_more_rounds():
    (samples,) = interleave([Contender("a", lambda _: None)], 1, budget_seconds=1e4, pause_seconds=0)
    assert len(samples) == ROUND_COUNTS[-1]


def test_the_pause_and_the_warm_up_happen_but_are_not_timed():
    start = time.perf_counter()
    (samples,) = interleave(
        [Contender("a", lambda _: None, lambda _: time.sleep(0.01))], 1, 0, pause_seconds=0.01
    )
    assert time.perf_counter() - start > 7 * 0.02
    assert np.median([sample.ns for sample in samples]) < 5e6


def test_workers_are_kept_off_our_cpu_and_let_back_even_after_an_interrupt():
    allowed, done = os.sched_getaffinity(0), threading.Event()
    worker = threading.Thread(target=done.wait, daemon=True)
    worker.start()
    with suppress(KeyboardInterrupt), workers_apart(2):
        ours, theirs = os.sched_getaffinity(0), os.sched_getaffinity(worker.native_id)
        raise KeyboardInterrupt
    assert os.sched_getaffinity(0) == os.sched_getaffinity(worker.native_id) == allowed
    done.set()
    assert (len(ours), theirs) == (1, allowed - ours or allowed)


def test_agreement_counts_bits_and_not_values():
    expected = np.array([[0.0, 2.0, np.nan, 2.0, np.inf]], np.float32)
    outputs = np.array([[-0.0, 2.0, np.nan, 3.0, np.inf]], np.float32)
    assert agreement(outputs, expected) == Agreement(3, 5, pytest.approx(1 / np.sqrt(8 / 3), rel=1e-3))
    outputs[0, 1] = np.nan
    assert agreement(outputs, expected).worst_difference is None


def test_last_level_caches_are_summed_once_each(tmp_path):
    for cpu in range(4):
        caches = [(1, "32K", f"{cpu}"), (2, "512K", f"{cpu}"), (3, "32768K", "0-1" if cpu < 2 else "2-3")]
        for index, values in enumerate(caches):
            folder = tmp_path / f"cpu{cpu}/cache/index{index}"
            folder.mkdir(parents=True)
            for name, value in zip(("level", "size", "shared_cpu_list"), values, strict=True):
                (folder / name).write_text(f"{value}\n")
    assert machine.cache_sizes(tmp_path, [0, 1]) == (2**19, 2**25)
    assert machine.cache_sizes(tmp_path, [0, 1, 2, 3]) == (2**19, 2**26)
    assert machine.cache_sizes(tmp_path, [7]) == (None, None)


def test_another_busy_process_is_seen():
    watched, as_a_peer = machine.watch(), machine.watch(with_children=True)
    subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 0.4: pass"], check=True)
    assert as_a_peer().other_cpu_seconds + 0.25 < watched().other_cpu_seconds


def reasons(environment=(), **changes):
    record = made_up_record()
    software = replace(record.software, environment=dict(environment))
    return " ".join(invalid_reasons(record.machine, software, [replace(record.races[0], **changes)]))


def test_what_makes_a_run_invalid():
    assert reasons() == ""
    assert reasons(conditions=Conditions(10, 0.5, 0.2, None, None, None)) == ""
    assert "other processes" in reasons(conditions=Conditions(10, 6, None, None, None, None))
    assert "hypervisor" in reasons(conditions=Conditions(10, 0, 3, None, None, None))
    assert "read from disk" in reasons(conditions=Conditions(10, 0, 0, None, None, None, major_faults=5000))
    assert "4 threads shared 2 CPUs" in reasons(threads=4)
    assert "OMP_WAIT_POLICY" in reasons(environment={"OMP_WAIT_POLICY": "passive"})
    wrong = replace(made_up_record().races[0].entries[0], agreement=(Agreement(0, 10, 2.0),) * 3)
    assert "far from ggml's" in reasons(entries=(wrong,))
