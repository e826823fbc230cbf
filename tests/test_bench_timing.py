import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from bankml.bench import machine
from bankml.bench.races import agreement
from bankml.bench.records import Agreement, Conditions
from bankml.bench.statistics import p95, paired_ratio
from bankml.bench.validity import invalid_reasons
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


def test_too_few_rounds_get_no_interval():
    ratio = paired_ratio([4, 4, 4, 4], [2, 2, 2, 2])
    assert (ratio.median, ratio.verdict) == (2, "too few rounds")
    assert np.isnan([ratio.low, ratio.high]).all()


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
    start, with_peers = machine.usage(), machine.usage(with_children=True)
    subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 0.4: pass"], check=True)
    as_a_peer, as_another = machine.usage(with_children=True) - with_peers, machine.usage() - start
    assert as_a_peer.other_cpu_seconds + 0.25 < as_another.other_cpu_seconds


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
