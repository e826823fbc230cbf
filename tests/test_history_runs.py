"""`bankml runs` and `bankml.History`."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

import bankml
from bankml import BankmlError, Run
from bankml.gguf import resolve_source
from bankml.history import documents
from bankml.history.documents import read_documents
from bankml.history.hosts import host_name
from bankml.history.series import series_of
from support.history import SAMPLES, command, noisy_run

RUN, LLAMA_BENCH = SAMPLES / "run-v1.json", SAMPLES / "llama-bench.json"


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("BANKML_STORE", str(tmp_path / "runs.sqlite"))
    monkeypatch.chdir(tmp_path)


def written(text, name="input.json"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Path(name)


def ids(path):
    return [document.summary.id for document in read_documents(path)]


@pytest.mark.slow
def test_runs_are_imported_once_listed_shown_and_exported_as_they_were(capsys, tmp_path):
    assert "No runs found" in command(capsys, "runs", "list")
    assert command(capsys, "runs", "import", RUN, LLAMA_BENCH).count("added") == 2
    listed = {run["kind"]: run for run in json.loads(command(capsys, "runs", "list", "--json"))["runs"]}
    ours, theirs = listed["bankml"]["id"][:10], listed["llama-bench"]["id"][:10]
    text = command(capsys, "runs", "list", "--model", "QWEN")
    assert ours in text
    assert theirs not in text
    assert Run.load(RUN).verdict in command(capsys, "runs", "show", ours)
    assert "build 1 (3c585b3)" in command(capsys, "runs", "show", theirs[:6])

    command(capsys, "runs", "export", ours, "--out", "again")
    command(capsys, "runs", "export", theirs)
    Run.load(RUN).export("direct")
    for name in ("report.html", "report.md", "samples.csv"):
        assert (tmp_path / "again" / name).read_bytes() == (tmp_path / "direct" / name).read_bytes()
    exported = "again", f"bankml-report-{theirs}/llama-bench.json"
    assert command(capsys, "runs", "import", *exported).count("already stored") == 2


@pytest.mark.slow
def test_a_run_is_stored_unless_told_not_to_and_a_broken_store_costs_no_report(capsys, monkeypatch):
    monkeypatch.setattr("bankml.cli.bench.benchmark", lambda *arguments, **options: noisy_run(0))
    printed = command(capsys, "bench", "any", "--out", "kept", "--store", written("not a database " * 99))
    assert "was not stored" in printed
    assert Run.load("kept") == noisy_run(0)
    assert Path("kept/report.html").exists()
    command(capsys, "bench", "any", "--no-store")
    assert bankml.History().runs().empty
    printed = command(capsys, "bench", "any")
    ((id, host),) = bankml.History().runs()[["id", "host"]].to_numpy()
    assert (f"run {id}" in printed, host) == (True, host_name())
    assert bankml.History().add("kept") == [id]


def test_the_sample_store_opens(tmp_path):
    history = bankml.History(shutil.copy(SAMPLES / "store-v1.sqlite", tmp_path))
    runs = history.runs().set_index("kind")
    assert history.load(runs.loc["bankml", "id"]).record.model.synthetic
    with pytest.raises(BankmlError, match="has no report"):
        history.load(runs.loc["llama-bench", "id"])


def test_a_run_and_its_file_are_the_same_run(tmp_path):
    history, run = bankml.History(), noisy_run(0, invalid_reasons=("disturbed",))
    (id,) = history.add(run)
    assert history.add(written(documents.to_json(run.record))) == [id]
    assert history.load(id) == run
    assert history.runs()[["id", "valid"]].to_numpy().tolist() == [[id, False]]
    assert history.runs(model="absent").empty


def test_store_may_come_before_or_after_the_action(capsys):
    command(capsys, "runs", "--store", "other.sqlite", "import", RUN)
    assert "tiny-qwen3" in command(capsys, "runs", "list", "--store", "other.sqlite")
    assert bankml.History().runs().empty


@pytest.mark.parametrize("sample", [RUN, LLAMA_BENCH], ids=["run", "llama-bench"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])  # as the two PowerShells write
def test_a_file_saved_on_windows_or_reformatted_is_the_same_run(sample, encoding):
    text = json.dumps(json.loads(sample.read_bytes()), indent=4, sort_keys=True).replace("\n", "\r\n")
    assert ids(written(f"\r\n{text}\r\n\r\n".encode(encoding))) == ids(sample)


def test_appended_output_and_several_models_become_separate_runs():
    tests = json.loads(LLAMA_BENCH.read_bytes())
    later = [test | {"test_time": "2027-01-01T01:00:00+01:00"} for test in tests]
    other = [test | {"model_filename": "C:\\models\\other.gguf"} for test in tests]
    first, second, third = read_documents(written(json.dumps(tests + other) + "\n" + json.dumps(later)))
    assert [first.summary.id] == ids(LLAMA_BENCH) == ids(written("\n".join(map(json.dumps, tests))))
    assert (second.summary.created, third.summary.model) == ("2027-01-01T00:00:00+00:00", "other.gguf")


@pytest.mark.slow
@pytest.mark.parametrize("output", ["json", "jsonl"])
def test_the_real_llama_bench_is_read_as_it_reads_itself(output, llama_bench):
    options = f"-t 1 -p 8 -n 2 -pg 4,2 -d 16 -fa 0,1 -r 3 -o {output}".split()
    model = resolve_source("synthetic:tiny-llama:Q8_0", progress=False)
    printed = subprocess.run([llama_bench, "-m", model, *options], capture_output=True, check=True).stdout
    (run,) = read_documents(written(printed))
    every = series_of(run)
    assert {tuple(series.case) for series in every} == {
        ("end-to-end prefill", 1, 8, 16),
        ("end-to-end decode", 1, 2, 16),
        ("prefill 4, then decode", 1, 6, 16),
    }
    assert len({series.contender for series in every if "flash_attn=" in series.contender}) == 2
    for series, test in zip(every, json.loads(run.text), strict=True):
        assert 1 / series.seconds == pytest.approx(test["samples_ts"], rel=1e-4)


def changed(sample, **fields):
    value = json.loads(sample.read_bytes())
    return json.dumps(value | fields if isinstance(value, dict) else [value[0] | fields])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: "", "holds no runs"),
        (lambda: "[\n]\n", "holds no runs"),
        (lambda: "| model | size |\n", "-o json"),
        (lambda: LLAMA_BENCH.read_text()[:-4], "cut short"),
        (lambda: "[" * 100_000, "not JSON"),
        (lambda: b"GGUF\xff\xfe\x80", "not UTF-8"),
        (lambda: '{"name": 1}', "neither a run.json nor"),
        (lambda: "[1]", "neither a run.json nor"),
        (lambda: changed(LLAMA_BENCH, samples_ns=[5, 0]), "samples_ns.1"),
        (lambda: changed(LLAMA_BENCH, n_prompt=0), "no tokens"),
        (lambda: changed(RUN, version=99), "upgrade bankml"),
        (lambda: changed(RUN, races=[]), "damaged"),
        (lambda: changed(RUN, created="yesterday"), "not a date"),
    ],
)
def test_one_bad_file_is_named_and_nothing_is_imported(capsys, content, cause):
    message = command(capsys, "runs", "import", RUN, written(content()), status=1)
    assert cause in message
    assert "input.json" in message
    assert bankml.History().runs().empty


def test_a_file_past_the_limit_is_refused(capsys, monkeypatch):
    monkeypatch.setattr(documents, "MAX_RUN_BYTES", 100)
    assert "too large" in command(capsys, "runs", "import", RUN, status=1)


def test_names_in_a_file_cannot_steer_the_terminal(capsys):
    path = written(changed(LLAMA_BENCH, model_filename="a\x1b[2J\x00\nb", build_commit="\x1b[2J"))
    printed = "".join(
        command(capsys, "runs", *words) for words in (["import", path], ["list"], ["show", path])
    )
    assert r"a\x1b[2J\x00\nb" in printed
    assert "\x1b" not in printed
