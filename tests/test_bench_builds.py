"""Builds of ggml against the clock: against each other, and beside bankml's kernels."""

import json

import pytest

import bankml
from bankml import BankmlError, Run
from bankml.cli import main
from bankml.reference.foreign.build import Build

pytestmark = pytest.mark.slow
MODEL = "synthetic:tiny-llama:Q4_0"


def test_a_planted_slowdown_shows_in_its_type_alone(build, tmp_path, capsys):
    words = f"--types Q5_K Q6_K --batches 1 --quick --rounds 6 --json --fail-below 0.6 --out {tmp_path}"
    assert main(["ab", str(build("copy")), str(build("slow")), *words.split()]) == 3
    said = json.loads(capsys.readouterr().out)
    assert all((row["speedup"] < 0.6) == (row["format"] == "Q5_K") for row in said["rows"])
    assert said["low"] <= said["speedup"] <= said["high"] < 1
    assert said["same_bits"] is True
    assert [line.partition(":")[0] for line in said["regressions"]] == ["Q5_K at decode"]
    assert (
        bankml.History().load(bankml.History().add(tmp_path)[0]).markdown == (tmp_path / "ab.md").read_text()
    )


def test_each_round_of_a_whole_models_decode_has_its_own_processes(build, monkeypatch):
    """One process can stay a few percent faster than its twin, which no number of its rounds would show."""
    decoders, ask = set(), Build.ask

    def noting(self, request, *arguments, **options):
        if request == "time_tokens":
            decoders.add(self._worker.process.pid)
        return ask(self, request, *arguments, **options)

    monkeypatch.setattr(Build, "ask", noting)
    result = bankml.ab(build("copy"), build("copy"), MODEL, quick=True, batches=1, rounds=2, progress=False)
    trial = result.record.races[-1].trials[0]
    assert len(decoders) >= 4
    # Those that ended were no disturbance.
    assert trial.conditions.other_cpu_seconds < trial.conditions.seconds / 2


def test_a_build_races_beside_our_kernels_unless_it_is_wrong(build, tmp_path):
    builds = "--ggml", f"mine={build('copy')}", "--ggml", f"broken={build('repacked fault')}"
    words = "--only", "matmuls", "ladder", "--kernels", "fast", "--rounds", "1", "--no-store"
    assert main(["bench", MODEL, *builds, *words, "--out", str(tmp_path)]) == 1
    run = Run.load(tmp_path)
    for rows in run.ab, run.ladder:
        own = rows[rows["contender"] == "mine"]
        assert len(own)
        assert (own["exact_rows"] == own["compared_rows"]).all()
        assert "broken" not in set(rows["contender"])
    assert run.ratio("fast", "mine").median > 0
    with pytest.raises(BankmlError, match=r"'broken' is wrong.*repacked path"):
        run.ratio("fast", "broken")
    assert run.record.builds["mine"].libraries["libggml-cpu"] in (tmp_path / "report.md").read_text()


def test_a_race_takes_builds_and_outlives_one_that_crashes(build):
    kernel, builds = bankml.ladder("Q5_K")[-1], {"slow": build("slow"), "crashes": build("crash")}
    result = bankml.race(kernel, ladder=False, ggml=builds, quick=True, rounds=3, progress=False)
    assert result.ratio("slow", "ggml").median < 0.6
    assert "slow" not in set(result.table["rival"])  # which is a shipped kernel
    assert "crashes: its process ended" in result.verdict


@pytest.mark.parametrize(
    ("ggml", "only", "cause"),
    [
        ("ggml={}", "matmuls", "another contender is called 'ggml'"),
        (["{}", "{}"], "matmuls", "two builds of ggml are called 'build'"),
        ("mine={}", "token", "which `only` leaves out"),
        ("mine={}/none", "matmuls", "mine: there is no folder"),
    ],
)
def test_a_build_that_cannot_race_is_refused(build, ggml, only, cause):
    given = ggml.format(build("copy")) if isinstance(ggml, str) else [build("copy")] * len(ggml)
    with pytest.raises(BankmlError, match=cause):
        bankml.benchmark(MODEL, ggml=given, only=only, rounds=1, progress=False)
