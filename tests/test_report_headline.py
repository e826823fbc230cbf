"""What the first screen chooses and concludes, on samples whose answers are known."""

from dataclasses import replace

import pytest
from bs4 import BeautifulSoup
from pytest import approx  # noqa: PT013

from bankml import BankmlError, Run
from bankml.bench.records import Agreement, KernelCheck, Peak
from bankml.bench.statistics import Ratio
from bankml.report import method
from bankml.report.ratios import ratio_columns
from bankml.report.wording import ratio_cell
from support.bench import MS, made_up_record, made_up_whole_record


def lines(record):
    return [" ".join(line.split()) for line in Run(record).verdict.splitlines() if line]


def scaled(race, label, factor):
    def slowed(entry):
        parts = tuple(replace(part, ns=tuple(round(ns * factor) for ns in part.ns)) for part in entry.parts)
        return replace(entry, pass_ns=tuple(round(ns * factor) for ns in entry.pass_ns), parts=parts)

    return replace(race, entries=tuple(slowed(e) if e.label == label else e for e in race.entries))


def with_races(record, **changes):
    return replace(record, races=tuple(replace(race, **changes) for race in record.races))


def by_depth(*slowdowns):
    """Ours is twice as fast as llama.cpp, until it is slowed at each depth."""
    record = made_up_whole_record()
    decode = replace(record.races[1], section="depth", entries=record.races[1].entries[:-1])
    races = (replace(scaled(decode, "fast", by), depth=512 * n) for n, by in enumerate(slowdowns))
    return replace(record, races=tuple(races))


def with_mine(record, slowdown=1.25):
    """A user's kernel joins every race, in second place."""

    def joined(race):
        mine = scaled(race, "fast", slowdown).entries[0]
        steps = {
            name: tuple(tuple(round(ns * slowdown) for ns in row) for row in getattr(mine, name))
            for name in ("matmul_ns", "preparation_ns")
        }
        mine = replace(mine, label="mine", kernels={"Q8_0": "mine"}, **steps)
        return replace(race, entries=(race.entries[0], mine, *race.entries[1:]))

    checks = *record.checks, KernelCheck("Q8_0", "mine", True, (), 9, sha256="a" * 64)
    return replace(record, races=tuple(map(joined, record.races)), checks=checks)


def test_the_first_screen():
    record = made_up_whole_record()
    prefill = replace(record.races[0], peak=Peak("vpdpbusd", 128, (1000 * 1000,)))  # 64,320 in 0.5025 s
    machine = replace(record.machine, cpu_family="25", cpu_model="17")
    software = replace(
        record.software, versions={"llama-cpp-python": "0.3"}, libraries={"ggml-cpu": "c" * 64}
    )
    assert lines(replace(record, races=(prefill, *record.races[1:]), machine=machine, software=software)) == [
        "CPU: A CPU, family 25, model 17; AVX2; 2 threads",
        "Model: made up; Q8_0; 400 MB of weights",
        "llama.cpp: llama-cpp-python 0.3; AVX2; ggml-cpu cccccccc",
        "Run: valid",
        "Floor: memory reads 20.0 GB/s",
        "Roof: 0.000128 G int8 products/s with vpdpbusd",
        "Decode at depth 100 Tokens/s Against llama.cpp (95%) fast against it (95%) Of floor",
        "fast 20.0 2.00x (2.00 to 2.00) 40%",
        "llama.cpp 10.0 20%",
        "fork 12.8 1.60x (too few rounds) 1.25x (too few rounds) 26%",
        "Prefill of 100 Tokens/s Against llama.cpp (95%) Of int8 roof",
        "fast 100 5.00x (too few rounds) 50%",
        "llama.cpp 20.0 10%",
        "The logits of fast were not compared with llama.cpp's.",
        "Work on ffn_up in fast: its time above the floor is 30% of a token at depth 100. It reads its "
        "weights at 50% of the floor. No kernel was timed in cache, which would show what binds it.",
    ]


def test_the_row_to_work_on_is_furthest_above_its_floor_and_not_the_longest():
    record = made_up_whole_record()
    token = record.races[2]
    matmul, *others = token.entries[0].parts
    ours = replace(token.entries[0], parts=(replace(matmul, nbytes=580 * MS), *others))
    verdict = Run(replace(record, races=(replace(token, entries=(ours, *token.entries[1:])),))).verdict
    assert "Work on sampler in fast: its time above the floor is 16% of a token" in verdict


def test_a_large_remainder_is_pointed_out_but_is_no_row_to_work_on():
    record = made_up_record(fast_ms=(5, 5, 9))
    assert "No part accounts" not in Run(record).verdict
    verdict = Run(replace(record, races=(scaled(record.races[0], "fast", 2), record.races[1]))).verdict
    assert "Work on ffn_up" in verdict
    assert "No part accounts for another 52%" in verdict


@pytest.mark.parametrize(("products", "words"), [(48, "by its int8 products"), (480, "other than products")])
def test_the_roof_says_what_binds_a_compute_bound_row(products, words):
    """In cache, ffn_up's 640 products take 13.3 ms."""
    record = made_up_record()
    prefill = replace(record.races[0], section="prefill", peak=Peak("vpdpbusd", products, (MS,) * 5))
    assert words in Run(replace(record, races=(*record.races, prefill))).verdict


def test_the_headline_is_the_least_flattering_depth():
    run = Run(by_depth(1, 1.6, 1.25))
    assert "fast 12.5 1.25x (1.25 to 1.25) 25%" in lines(run.record)
    assert "Decode at depth 512" in run.verdict
    assert run.ratio("fast", "llama.cpp").median == approx(1.25)
    assert run.ratio("fast", "llama.cpp", depth=0).median == approx(2)


def test_a_floor_that_moved_is_one_range_and_never_rises_with_depth():
    record = by_depth(1, 1)
    deep = scaled(replace(record.races[1], nbytes=2000 * MS), "good read", 0.5)
    run = Run(replace(record, races=(record.races[0], deep)))
    assert "memory reads 20.0 to 40.0 GB/s; it moved" in run.verdict
    assert list(run.depth.query("contender == 'fast'")["floor_tokens_per_s"]) == approx([100, 80])


@pytest.mark.parametrize(("slowdown", "said"), [(1, False), (1.5, False), (4, True)])
def test_sections_that_disagree_by_more_than_their_intervals_say_so(slowdown, said):
    record = made_up_whole_record()
    verdict = Run(replace(record, races=(record.races[1], scaled(record.races[2], "fast", slowdown)))).verdict
    assert ("Sections disagree" in verdict) == said
    assert ("200 ms in the token budget at depth 100, but 50.0 ms end to end" in verdict) == said


def test_no_share_of_the_floor_passes_100_percent():
    assert "fast 40.0 2.00x (2.00 to 2.00) 100%+" in lines(made_up_record(floor_ms=35))


def test_a_plot_says_no_difference_where_the_text_does():
    record = made_up_whole_record()
    decode = record.races[1]
    ours = replace(decode.entries[0], pass_ns=(300 * MS, 900 * MS, 270 * MS, 330 * MS, 240 * MS))
    run = Run(replace(record, races=(replace(decode, entries=(ours, *decode.entries[1:])),)))
    assert run.ratio("fast", "llama.cpp").median == approx(4 / 3)
    assert "fast 13.3 no difference (0.61 to 1.47) 27%" in lines(run.record)
    assert "13.3, no difference" in [text.get_text() for text in run.plot().axes[0].texts]


@pytest.mark.parametrize(
    ("found", "cell"),
    [
        ((1.031, 1.026, 1.034), "1.031x (1.026 to 1.034)"),
        ((1.02, 1.004, 1.16), "1.020x (1.004 to 1.160)"),
        ((1.001, 0.998, 1.003), "no difference (0.998 to 1.003)"),
    ],
)
def test_a_narrow_interval_or_one_that_nearly_holds_1_gets_a_third_decimal(found, cell):
    assert ratio_cell(ratio_columns("speedup", Ratio(*found)) | {"valid": True}) == cell


def test_an_invalid_run_says_so_first_and_draws_no_conclusion(tmp_path):
    record = replace(made_up_record(), invalid_reasons=("the sky fell",))
    assert lines(record)[0].startswith("Invalid run.")
    assert lines(record)[0].endswith("the sky fell.")
    for run, concludes in (Run(made_up_record()), True), (Run(record), False):
        text = BeautifulSoup(run.export(tmp_path).read_text(), "html.parser").text
        assert [words in text for words in ("2.00x", "Work on", "Bound by")] == [concludes] * 3
        assert (b"2.00x" in run.plot("matmuls").svg() + run.plot("speedup").svg()) == concludes


def test_the_run_says_what_precision_it_reached_and_what_it_took_again():
    record = with_races(made_up_record(), precision=0.01)
    assert "Run: valid; within the ±1% that was asked" in lines(record)
    decode, ceiling = with_races(
        record, conditions=replace(record.races[0].conditions, discarded_seconds=1.5)
    ).races
    ours = replace(decode.entries[0], pass_ns=(40 * MS,) * 5)
    run = lines(replace(record, races=(replace(decode, entries=(ours, *decode.entries[1:])), ceiling)))[3]
    assert run == (
        "Run: valid; ±1% was asked, and the widest headline interval is ±45.0%; "
        "1.50 s of disturbed turns were taken again"
    )


def test_the_method_is_that_of_the_runner_that_made_the_record():
    old, new = (
        str(method.folded(r)) for r in (made_up_record(), with_races(made_up_record(), precision=0.01))
    )
    for words in "slices of milliseconds", "8, 14, 22 or 34", "taken again":
        assert (words in old, words in new) == (False, True)


def test_any_two_contenders_have_a_ratio():
    run = Run(with_mine(made_up_whole_record()))
    found = run.ratio("mine", "fast")
    assert [found.median, found.low, found.high] == approx([0.8] * 3)
    assert run.ratio("llama.cpp", "mine").median == approx(0.625)
    assert run.ratio("fork", "mine").median == approx(1)
    assert run.ratio("mine", "llama.cpp", "end-to-end prefill").median == approx(4)


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (("fast", "absent"), {}, "no contender 'absent'; the contenders are 'fast', 'llama.cpp'"),
        (("fast", "good read"), {}, "no contender 'good read'"),
        (("fast", "llama.cpp"), {"section": "token"}, "only 'decode', 'prefill', 'end-to-end decode'"),
        (("fast", "llama.cpp"), {"threads": 7}, "threads=7, only 2"),
        (("ggml", "llama.cpp"), {}, "never in the same race"),
    ],
)
def test_a_ratio_that_was_not_measured_is_refused(names, options, message):
    record = made_up_whole_record()
    with pytest.raises(BankmlError, match=message):
        Run(replace(record, races=record.races + made_up_record().races)).ratio(*names, **options)


def test_a_ratio_never_slips_from_the_whole_model_to_its_matmuls():
    record, matmuls = with_mine(made_up_whole_record()), made_up_record().races[0]
    twin = replace(matmuls.entries[0], label="mine")
    alone = replace(matmuls, threads=1, entries=(twin, *matmuls.entries))
    run = Run(replace(record, races=(*record.races, alone)))
    assert run.ratio("mine", "fast", "decode").median == approx(0.8)
    assert run.ratio("mine", "fast", "decode matmuls").median == approx(1)
    with pytest.raises(BankmlError, match=r"in 'end-to-end decode', .* threads=1, only 2"):
        run.ratio("mine", "fast", threads=1)


def test_a_wrong_contender_has_no_ratio():
    record = made_up_record()
    decode = record.races[0]
    wrong = replace(decode.entries[0], agreement=(Agreement(0, 9, 4.0),) * 3)
    with pytest.raises(BankmlError, match="'fast' is wrong"):
        Run(replace(record, races=(replace(decode, entries=(wrong, *decode.entries[1:])),))).ratio(
            "fast", "ggml"
        )


def test_a_users_kernel_has_a_ratio_against_the_shipped_one_in_every_table(tmp_path):
    record, decode = made_up_whole_record(), made_up_record().races[0]
    ladder = replace(decode, section="ladder")
    run = Run(with_mine(replace(record, races=(*record.races, *by_depth(1).races, decode, ladder))))
    for name in "end_to_end", "token", "depth", "ab", "budget", "layers", "matmuls", "ladder":
        rows = run.table(name)
        rows = rows[~rows.isin(["(remainder)"]).any(axis=1)]
        mine = rows["contender"] == "mine"
        assert list(rows.loc[mine, "over_shipped"]) == approx([0.8] * max(1, mine.sum()))
        assert set(rows.loc[mine, "shipped"]) == {"fast"}
        assert rows.loc[~mine, "over_shipped"].isna().all()
    page = BeautifulSoup(run.export(tmp_path).read_text(), "html.parser")
    timed = [table for table in page("table") if table.find("td", string="mine") and "(95%)" in table.text]
    assert len(timed) > 6
    assert all("Against fast (95%)" in table.thead.text for table in timed)
