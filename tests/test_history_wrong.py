"""A contender that is known to be wrong has no speed in any comparison, listing or sweep."""

import json
import re
from dataclasses import replace

import pandas as pd
import pytest

import bankml
from bankml import BankmlError, Run
from bankml.bench.records import WHOLE_MODEL, Agreement, read_record, to_json
from bankml.history import sweep
from bankml.history.cell import Outcome
from support.history import SAMPLES, command

RIGHT = read_record(SAMPLES / "run-v1.json")


@pytest.fixture(autouse=True)
def own_store(tmp_path, monkeypatch):
    monkeypatch.setenv("BANKML_STORE", str(tmp_path / "runs.sqlite"))
    monkeypatch.chdir(tmp_path)


def zeroed(only_fast=False):
    """As a SwiGLU that returns zeros leaves a version 1 run: its checks pass, and its logits are far."""

    def spoiled(race):
        far = (Agreement(0, 512, 4.2),)
        entries = [e for e in race.entries if not only_fast or e.role != "ours" or e.label == "fast"]
        if race.section == "end-to-end prefill":
            entries = [replace(e, agreement=far) if e.label == "fast" else e for e in entries]
        return replace(race, entries=tuple(entries))

    races = [race for race in RIGHT.races if not only_fast or race.section.startswith("end-to-end")]
    reason = "the end-to-end prefill outputs of 'fast' are far from ggml's on this model"
    return replace(RIGHT, races=tuple(map(spoiled, races)), invalid_reasons=(reason,))


@pytest.mark.parametrize("only_fast", [False, True])
@pytest.mark.parametrize("options", [(), ("--relative",)])
def test_a_run_whose_swiglu_returns_zeros_fails_the_check(capsys, only_fast, options):
    a, b = (bankml.History().add(Run(record))[0] for record in (RIGHT, zeroed(only_fast)))
    words = "compare", a, b, *options
    for form in ("text", "markdown", "csv"):
        printed = command(capsys, *words, "--format", form, "--fail-below", 0.5, status=3)
        assert "Regression: fast is wrong in B: its end-to-end prefill logits are far" in printed
    result = json.loads(command(capsys, *words, "--format", "json"))
    assert not [row for row in result["rows"] if row["contender"].endswith("fast")]
    assert result["warnings"][0].startswith("fast is wrong in B")


def test_it_has_no_speed_as_the_earlier_run_or_among_repeats():
    for a, b in (Run(zeroed()), Run(RIGHT)), ([Run(RIGHT), Run(zeroed())], Run(RIGHT)):
        comparison = bankml.compare(a, b)
        assert "fast" not in set(comparison.table["contender"])
        assert "exact" in set(comparison.table["contender"])
        assert comparison.warnings[0].startswith("fast is wrong in A")
    nothing = bankml.compare(Run(zeroed(True)), Run(RIGHT), relative=True)
    assert "Nothing has a speed" in nothing._repr_html_()
    with pytest.raises(BankmlError, match="fast is wrong in A"):
        nothing.plot()
    with pytest.raises(BankmlError, match="nothing to check"):
        nothing.regressions(0.9)


@pytest.mark.parametrize("only_fast", [False, True])
def test_a_stored_run_shows_no_speed_for_it(capsys, only_fast):
    (id,) = bankml.History().add(Run(zeroed(only_fast)))
    printed = command(capsys, "runs", "show", id)
    assert re.search(r"\d  llama\.cpp  ", printed)
    assert not re.search(r"\d  fast  ", printed)


@pytest.mark.parametrize("only_fast", [False, True])
def test_a_sweep_gives_it_no_row_and_measures_nothing_against_it(capsys, monkeypatch, only_fast):
    record = zeroed(only_fast)
    record = replace(record, races=tuple(race for race in record.races if race.section in WHOLE_MODEL[:2]))
    monkeypatch.setattr(sweep, "run_cell", lambda key: Outcome("measured", to_json(record).decode()))
    words = "synthetic:tiny-llama:Q8_0", "--kernels", "fast", "exact", "--out", "table.csv"
    assert "fast has no speed in run" in command(capsys, "sweep", *words)
    table = pd.read_csv("table.csv")
    assert "fast" not in set(table["contender"])
    assert "llama.cpp" in set(table["contender"])
    assert table["over_first"].isna().all()
