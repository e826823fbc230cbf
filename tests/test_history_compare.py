"""`bankml compare`, on synthetic runs whose true ratios are known."""

import io
import json
from dataclasses import replace

import pandas as pd
import pytest
from bs4 import BeautifulSoup

import bankml
from bankml import BankmlError, Run
from bankml.bench.records import KernelCheck, to_json
from bankml.history.archive import save_measured
from bankml.store import Store
from support.history import SAMPLES, command, noisy_run


def fast(comparison):
    return comparison.table.set_index("contender").loc["fast"]


def with_decode(run, **changes):
    decode, *others = run.record.races
    return Run(replace(run.record, races=(replace(decode, **changes), *others)))


@pytest.fixture
def saved(tmp_path):
    def save(run, name):
        (tmp_path / name).write_bytes(to_json(run.record))
        return str(tmp_path / name)

    return save


@pytest.mark.slow
def test_a_against_a_is_no_difference_at_the_stated_rate_and_a_planted_tenth_is_always_caught():
    alike = [bankml.compare(noisy_run(seed), noisy_run(seed + 1000)) for seed in range(150)]
    verdicts = pd.concat(comparison.table["verdict"] for comparison in alike)
    assert 0.95 < (verdicts == "no difference").mean() < 0.99
    assert not any(comparison.regressions(0.95) for comparison in alike)
    assert all(bankml.compare(noisy_run(s), noisy_run(s + 1000, 1.1)).regressions(0.95) for s in range(40))


def test_the_ratio_is_bs_speed_over_as():
    comparison = bankml.compare(noisy_run(0), noisy_run(1, 0.5))
    row = fast(comparison)
    assert (row["ms_a"], row["ms_b"], row["ratio"]) == pytest.approx((40, 20, 2), rel=0.03)
    assert (row["verdict"], row["kernels_b"], row["interval_over"]) == ("faster", "tuned", "samples")
    assert list(comparison.table["contender"]) == ["fast", "ggml", "memory floor"]
    assert comparison.warnings == ()


def test_a_slower_machine_is_pointed_out_and_cancels_when_relative():
    a, b = noisy_run(0), noisy_run(1, machine_slowdown=1.3)
    assert fast(bankml.compare(a, b))["verdict"] == "slower"
    assert "baseline moved" in bankml.compare(a, b).warnings[0]
    assert "But a baseline moved too" in repr(bankml.compare(a, b)).splitlines()[0]
    assert fast(bankml.compare(a, b, relative=True))["verdict"] == "no difference"
    assert bankml.compare(a, noisy_run(1, 1.1, machine_slowdown=0.7), relative=True).regressions(0.95)


def test_repeated_runs_put_drift_into_the_interval():
    a = [noisy_run(seed, machine_slowdown=drift) for seed, drift in enumerate((1.0, 1.2, 0.9))]
    b = [noisy_run(seed, machine_slowdown=drift) for seed, drift in enumerate((1.15, 0.95, 1.1), 3)]
    assert fast(bankml.compare(a[0], b[0]))["verdict"] == "slower"
    assert tuple(fast(bankml.compare(a, b))[["verdict", "interval_over"]]) == ("no difference", "runs")
    assert fast(bankml.compare([a[0]] * 3, [b[0]] * 3))["interval_over"] == "samples"  # copies are no repeats


def test_a_race_on_fewer_layers_is_not_taken_for_a_faster_one():
    def prefill(matmuls, ns):
        run = noisy_run(0)
        entry = replace(run.record.races[1].entries[0], pass_ns=(ns,) * 5)
        race = replace(run.record.races[1], section="prefill", matmuls=matmuls, entries=(entry,))
        return Run(replace(run.record, races=(*run.record.races, race)))

    table = bankml.compare(prefill((0,), 1000), prefill((0, 1), 2000)).table
    assert table.set_index("section").loc["prefill matmuls", "ratio"] == pytest.approx(1)


def test_each_kind_of_difference_is_a_warning(tmp_path):
    a = noisy_run(0)
    machine, model = replace(a.record.machine, cpu="Another"), replace(a.record.model, sha256="f" * 64)
    for changes, warning in [
        ({"machine": machine}, "Machines differ: the CPU is A CPU in A, and Another in B."),
        ({"model": model}, "Models differ: the sha256 is 000000000000 in A, and ffffffffffff in B."),
        ({"quick": True}, "Settings differ: the effort is full in A, and quick in B."),
        ({"invalid_reasons": ("it was hot",)}, "in B is invalid: it was hot."),
        ({}, "The same run is on both sides."),
    ]:
        (given,) = bankml.compare(a, noisy_run(0, **changes)).warnings
        assert given.endswith(warning)
    store = tmp_path / "runs.sqlite"
    twins = [save_measured(Store(store), noisy_run(n).record, f"twin{n}").short_id for n in (0, 1)]
    assert "the host is twin0 in A, and twin1 in B" in bankml.compare(*twins, store=store).warnings[0]


def test_a_swapped_kernel_meets_the_one_that_it_replaced_and_a_row_alone_is_named():
    a = noisy_run(0)
    ours, *baselines = a.record.races[0].entries
    b = with_decode(a, entries=(replace(ours, label="mine"), replace(ours, label="spare"), *baselines))
    comparison = bankml.compare(a, b)
    assert comparison.table["contender"][0] == "fast to mine"
    assert comparison.warnings == ("Only B timed spare in decode matmuls, 2 threads.",)


def test_a_check_never_passes_for_want_of_anything_to_check():
    a = noisy_run(0)
    untimed = with_decode(a, entries=a.record.races[0].entries[1:])
    wrong = Run(replace(untimed.record, checks=(KernelCheck("Q8_0", "tuned", False, ("NaN",), 9),)))
    assert bankml.compare(a, wrong).regressions(0.9) == [
        "tuned is wrong in B: tuned for Q8_0 failed its check: NaN"
    ]
    with pytest.raises(BankmlError, match="nothing to check"):
        bankml.compare(a, untimed).regressions(0.9)
    with pytest.raises(BankmlError, match=r"nothing alike.*2 threads.*7 threads"):
        bankml.compare(a, with_decode(a, threads=7))
    with pytest.raises(BankmlError, match="too few samples"):
        bankml.compare(noisy_run(0, rounds=3), noisy_run(1, 2, rounds=3)).regressions(0.9)


def test_the_command_fails_below_the_limit_and_only_then(capsys, saved, tmp_path):
    store = tmp_path / "runs.sqlite"
    (a,), slow = bankml.History(store).add(noisy_run(0)), saved(noisy_run(1, 1.1), "slow, odd.json")

    def compared(b, *options, status=0):
        return command(capsys, "compare", a, b, "--store", store, *options, status=status)

    assert "slower" in compared(slow)
    assert "Regression: fast in decode matmuls, 2 threads: 0.9" in compared(
        slow, "--fail-below", 0.95, status=3
    )
    assert "Passed, but" not in compared(slow, "--fail-below", 0.8)
    assert "too noisy" in compared(saved(noisy_run(2), "same.json"), "--fail-below", 0.999)
    for limit in ("95", "0", "nan"):
        assert "such as 0.95" in compared(slow, "--fail-below", limit, status=1)
    assert "cannot read absent.json" in compared("absent.json", status=1)
    repeats = ",".join(saved(noisy_run(seed), f"{seed}.json") for seed in (3, 4))
    assert set(pd.read_csv(io.StringIO(compared(repeats, "--format", "csv")))["interval_over"]) == {"runs"}


@pytest.mark.parametrize(("limit", "status", "word"), [(0.95, 3, "Failed"), (0.8, 0, "Passed")])
def test_markdown_opens_with_the_outcome_the_check_and_the_sides(capsys, saved, limit, status, word):
    sides = saved(noisy_run(0), "a.json"), saved(noisy_run(1, 1.1), "b.json")
    text = command(capsys, "compare", *sides, "--format", "markdown", "--fail-below", limit, status=status)
    _, outcome, check, a, b, table, *_ = text.split("\n\n")
    row = fast(bankml.compare(*sides))
    ratio = "{ratio:.3f} ({low:.3f} to {high:.3f})".format(**row)
    assert outcome == f"B is slower in 1 of 1 row. The worst is fast in decode matmuls, 2 threads: {ratio}."
    assert check.startswith(f"> **{word} --fail-below {limit}.**")
    assert (a[:10], b[:10], "A CPU" in a) == ("A: made up", "B: made up", True)
    assert f"| **fast** | **{ratio}** | **slower** | **{row['ms_a']:.1f}** | **{row['ms_b']:.1f}** |" in table


def test_a_comparison_with_an_invalid_run_draws_no_conclusion():
    comparison = bankml.compare(noisy_run(0), noisy_run(1, 2, invalid_reasons=("it was hot",)))
    assert "Failed --fail-below 0.95, on invalid figures." in str(comparison._page(0.95))
    text = repr(comparison)
    assert text.startswith("No conclusion.")
    assert "slower" not in text


def test_two_builds_of_llama_bench_are_compared_test_by_test(tmp_path):
    sample, path = SAMPLES / "llama-bench.json", tmp_path / "b.json"
    tests = json.loads(sample.read_bytes())
    slower = [
        t | {"build_number": 2, "poll": 0, "samples_ns": [4 * ns for ns in t["samples_ns"]]} for t in tests
    ]
    path.write_text(json.dumps(slower[::-1]))
    comparison = bankml.compare(sample, path)
    assert list(comparison.table["ratio"]) == pytest.approx([0.25] * 4)
    assert comparison.warnings == ("Settings differ: poll is 50 in A, and 0 in B.",)
    with pytest.raises(BankmlError, match="raced no ggml"):
        bankml.compare(sample, path, relative=True)
    path.write_text(json.dumps([*tests, tests[0] | {"model_filename": "other.gguf"}]))
    with pytest.raises(BankmlError, match="several models"):
        bankml.compare(sample, path)


def test_the_display_keeps_names_as_text_and_the_plot_draws_each_interval():
    a = noisy_run(0)
    name = "<script>$\\x$</script>"
    comparison = bankml.compare(a, noisy_run(1, model=replace(a.record.model, name=name)))
    page = BeautifulSoup(comparison._repr_html_(), "html.parser")
    assert name in page.get_text()
    assert not page.find("script")
    plot = comparison.plot()
    drawn = [list(line.get_xdata()) for line in plot.axes[0].lines]
    assert all(interval in drawn for interval in comparison.table[["low", "high"]].to_numpy().tolist())
    assert plot.png().startswith(b"\x89PNG")
