"""What `bankml ab` concludes from samples. The times are made up, in the races of a stored run."""

import json
from dataclasses import replace

import numpy as np
import pytest

import bankml
from bankml import AbRun, BankmlError
from bankml.bench.ab.judging import may_hide_a_change, needs_a_second_trial, speedup, verdict_of
from bankml.bench.ab.records import AFTER, BEFORE, Loss
from bankml.bench.ab.trials import Track, confirmed
from bankml.cli import main
from bankml.timing import Pace
from support.history import SAMPLES

SAMPLE = SAMPLES / "ab-v1.json"
RECORD = AbRun.load(SAMPLE).record
RACE = RECORD.races[0]


def timed(race, *slowdowns, noise=0.01, rounds=40, seed=0):
    """A trial for each slowdown. The machine drifts far more than that, under both builds."""
    rng, shape = np.random.default_rng(seed), (len(race.parts) or 1, rounds)

    def trial(slowdown):
        drift = 1e6 * rng.lognormal(0, 0.2, rounds)
        ns = {b: drift * by * rng.lognormal(0, noise, shape) for b, by in ((BEFORE, 1), (AFTER, slowdown))}
        return replace(
            race.trials[0], ns={b: tuple(map(tuple, t.astype(int).tolist())) for b, t in ns.items()}
        )

    return replace(race, trials=tuple(map(trial, slowdowns)))


def run(slowdowns, **changes):
    races = (timed(race, slowdowns.get(race.format, 1), seed=n) for n, race in enumerate(RECORD.races))
    return AbRun(replace(RECORD, **{"races": tuple(races), "invalid_reasons": (), **changes}))


def with_after(**changes):
    return {BEFORE: RECORD.builds[BEFORE], AFTER: replace(RECORD.builds[BEFORE], **changes)}


def words(result):
    return " ".join(result.verdict.split())


def test_three_percent_shows_in_its_type_alone_through_the_drift():
    result = run({RACE.format: 1.03})
    table = result.table
    assert ((table["verdict"] == "slower") == (table["format"] == RACE.format)).all()
    assert table["format"].nunique() > 2
    assert f"AFTER is slower in {RACE.format} at decode, 0.97" in words(result)
    assert {line.partition(" ")[0] for line in result.regressions(0.98)} == {RACE.format}
    assert result.regressions(0.95) == result.unresolved(0.95) == []


def test_a_check_that_passes_on_noise_says_so():
    races = (*run({}).record.races[1:], timed(RACE, 1, noise=0.3, rounds=6))
    result = run({}, races=races)
    assert result.regressions(0.97) == []
    assert [line.partition(":")[0] for line in result.unresolved(0.97)] == [f"{RACE.format} at decode"]
    assert f"%, in {RACE.format} at decode." in words(result)


def test_a_plain_kernel_that_was_not_timed_is_named():
    assert "Not timed: the plain path of Q4_K;" in words(AbRun(RECORD))


@pytest.mark.parametrize(
    ("slowdowns", "verdict"),
    [((1.03, 1.03), "slower"), ((0.97, 0.97), "faster"), ((1.05, 1), "no difference"), ((1.01,), "level")],
)
def test_a_change_must_show_in_both_trials_and_exceed_what_two_processes_differ_by(slowdowns, verdict):
    assert verdict_of(speedup([timed(RACE, *slowdowns)])) == verdict


def test_a_tokens_ratio_weighs_each_type_by_its_time():
    result = run({RACE.format: 2})
    rows = result.table.query("batch == 1 and kind == 'all' and format != 'whole model'")
    assert result.speedup.median == pytest.approx(rows["before_ms"].sum() / rows["after_ms"].sum(), rel=0.05)
    assert 0.5 < result.speedup.median < 1


@pytest.mark.parametrize(("slowdown", "trials"), [(1, 1), (1.04, 2), (1.5, 1)])
def test_only_a_small_change_is_raced_again(slowdown, trials):
    race = timed(RACE, slowdown)
    assert (
        len(confirmed([], Track(RECORD.threads, [], Pace(seconds=1), 1), lambda pace: race).trials) == trials
    )
    assert needs_a_second_trial(race) == (trials == 2)


def test_a_change_that_noise_may_hide_gets_a_longer_race():
    noisy, limits = timed(RACE, 1.03, noise=0.2, rounds=6), []
    assert may_hide_a_change(noisy)

    def race(pace):
        limits.append(pace.seconds)
        return noisy if pace.seconds == 1 else timed(RACE, 1.03)

    assert (
        verdict_of(speedup([confirmed([], Track(RECORD.threads, [], Pace(seconds=1), 9), race)])) == "slower"
    )
    assert limits == [1, 9, 9]


def test_an_invalid_run_draws_no_conclusion():
    result = run({RACE.format: 2}, invalid_reasons=("another program was running",))
    assert set(result.table["verdict"]) == {"not judged"}
    assert "slower" not in result.markdown
    assert "another program was running" in words(result)


def test_a_token_has_no_ratio_if_one_of_its_types_was_lost():
    kept = tuple(race for race in run({}).record.races if race.format != RACE.format)
    assert run({}, races=kept, losses=(Loss(RACE.format, AFTER, "it crashed"),)).speedup is None


def test_flags_and_moved_code_are_named_as_causes():
    before, slower = RECORD.builds[BEFORE], {RACE.format: 1.03}
    moved = with_after(types=tuple(replace(t, line_offset=t.line_offset ^ 16) for t in before.types))
    assert "code has moved" in words(run(slower, builds=moved))
    assert "code has moved" not in words(run({}, builds=moved)) + words(run(slower, builds=with_after()))
    fewer = with_after(flags=tuple(flag for flag in before.flags if flag != "AVX2"))
    assert "Only BEFORE has AVX2." in words(run(slower, builds=fewer))


def test_what_a_build_says_stays_text(tmp_path):
    text = "<script>alert(1)</script>|[a](b)"
    result = run({}, builds=with_after(commit=text), losses=(Loss("Q8_0", AFTER, text),))
    markdown = result.export(tmp_path).read_text()
    assert "alert(1)" in markdown
    assert text not in markdown
    assert "<script>alert" not in (tmp_path / "ab.html").read_text() + result._repr_html_()


def test_the_first_version_opens_whole_and_renders_from_the_store(tmp_path, capsys):
    store = tmp_path / "runs.sqlite"
    (stored,) = bankml.History(store).add(SAMPLE)
    assert main(["runs", "export", stored, "--store", str(store), "--out", str(tmp_path)]) == 0
    assert json.loads((tmp_path / "ab.json").read_text()) == json.loads(SAMPLE.read_text())
    again = AbRun.load(tmp_path)
    assert (again.wrong, again.same_bits) == ({}, False)
    assert again.record.model_check.first_difference.op == "SWIGLU"
    assert again.table.query("format == 'whole model'")["after_tokens_per_s"].gt(0).sum() == 2
    capsys.readouterr()
    assert main(["runs", "show", stored, "--store", str(store)]) == 0
    assert again.verdict in capsys.readouterr().out


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda record: record.update(version=2), "version 2"),
        (lambda record: record["builds"].pop(AFTER), "its builds are not"),
        (lambda record: record["races"][0]["parts"].pop(), "race 0 does not fit"),
        (lambda record: record["races"][0]["trials"][0]["ns"][AFTER][0].pop(), "race 0 does not fit"),
        (lambda record: record["races"][0].update(format="Q9"), "race 0 does not fit"),
    ],
)
def test_a_damaged_run_is_refused(tmp_path, damage, cause):
    record = json.loads(SAMPLE.read_text())
    damage(record)
    (tmp_path / "ab.json").write_text(json.dumps(record))
    with pytest.raises(BankmlError, match=cause):
        AbRun.load(tmp_path)
