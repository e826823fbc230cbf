"""The gate passes, says what it could not run, and keeps its record."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from bs4 import BeautifulSoup

import bankml
from bankml import BankmlError, GateResult, reference
from bankml.cli import main
from bankml.gate import checks, generation_rows, runner
from bankml.gate.checks import Check, NotRunError, tally
from bankml.reference.llama import LlamaCpp
from bankml.reference.llama_server import find_llama_server

SAMPLE = Path(__file__).parent / "samples" / "gate-v1.json"
TINY = "synthetic:tiny-llama:Q8_0"
LEAST = {
    "guard": 28,
    "tokenizer": 4258,
    "chat template": 317,
    **dict.fromkeys(["dequantise", "Q8_0 activations", "dot product"], 211),
    **dict.fromkeys(["embedding", "rms norm", "rope", "qkv", "batches"], 100),
    **dict.fromkeys(["attention chunk", "attention tiled", "attention split"], 100),
    "every type": 25 * 216,
    "swiglu": 24_600,
    "whole model": 28 * 30,
    "greedy": 15,
    "seeded sampling": 40,
    **dict.fromkeys(["convolution", "lfm2 checkpoint"], 100),
    **dict.fromkeys(["both APIs", "served tokens", "served counts", "replay"], 9),
    **dict.fromkeys(["w4a32", "parallel linear", "plan"], 8),
    **{op.replace("_", " "): 250 for op in checks.INEXACT_OPS},
    **{f"{family} logits": 35 for family in checks.FAMILY_SOURCES},
    "fast logits": 2,
    **{"persona_history": 100, "persona_postgres": 15, "persona_token": 15},
    **{"train_script": 84, "train_imprint": 3000},
    **dict.fromkeys(["gpu_q1_0", "gpu_q2_0"], 18_472 * (2 if os.environ.get("BANKML_BOTH_RENDERERS") else 1)),
}
# CI sets these, and then the row must run.
NEED_PROGRAMS = {"persona_postgres": "BANKML_POSTGRES_BIN", "persona_token": "BANKML_ANVIL"} | dict.fromkeys(
    ["gpu_q1_0", "gpu_q2_0"], "BANKML_BOTH_RENDERERS"
)


@pytest.fixture(autouse=True)
def restored_environment(monkeypatch):
    """The command would otherwise leave this set, and later benchmarks would call themselves invalid."""
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")


@pytest.mark.slow
def test_the_whole_gate_passes_on_smollm2_and_the_small_models(tmp_path):
    command = [
        Path(sys.executable).with_name("bankml"),
        "gate",
        "--json",
        "--threads",
        "2",
        "--out",
        tmp_path,
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    record = json.loads(done.stdout)
    rows = {row["name"]: row for row in record["rows"]}
    vectors, has_server = os.environ.get("BANKML_VECTORS"), bool(find_llama_server())
    for name, least in LEAST.items():
        if name in ("chat template", "served counts") and not has_server:
            assert "llama-server" in rows[name]["not_run"]
            continue
        if name in NEED_PROGRAMS and rows[name]["not_run"] and not os.environ.get(NEED_PROGRAMS[name]):
            continue
        assert (rows[name]["not_run"], rows[name]["passed"]) == (None, rows[name]["total"]), name
        assert rows[name]["total"] >= least, name
    models = [(model["architecture"], *model["formats"], model["synthetic"]) for model in record["models"]]
    assert models == [
        ("llama", "Q8_0", False),
        *[("qwen3", "Q1_0", True), ("qwen3", "Q2_0", True), ("llama", "Q8_0", True)],
        ("lfm2", "Q8_0", True),
        *((name, "F32", True) for name in ("qwen3moe", "lfm2moe", "qwen35", "qwen35moe", "qwen35")),
        *((name, "F32", True) for name in ("gemma3", "gemma4", "gemma4", "gpt-oss")),
    ]
    templates = 1 + (len(list(Path(vectors).glob("*.jinja"))) if vectors else 0)
    assert len(rows["chat template"]["tallies"]) == templates * has_server
    assert record == json.loads((tmp_path / "gate.json").read_text())


def with_row(monkeypatch, run, least=1):
    monkeypatch.setitem(runner.CHECKS, "later", Check("later", "a claim", least, run))
    return ["gate", "--only", "later"]


def passes(_):
    yield tally("<b>one</b> | two\x1b[2J", [("a", True), ("b", [True, True])])


def lacks(_):
    yield from passes(_)
    raise NotRunError("no GPU")


def breaks(_):
    yield from passes(_)
    raise BankmlError("it broke")


def misses_then_lacks(_):
    yield tally("one", [("a", True), ("b", [True, False])])
    raise NotRunError("no GPU")


@pytest.mark.parametrize(
    ("run", "least", "code", "line"),
    [
        (passes, 3, 0, "3 of 3 passed"),
        (passes, 4, 4, "3 of 4 FAILED: too few cases: it needs 4"),
        (lambda _: [], 0, 4, "0 of 0 FAILED"),
        (lacks, 3, 5, "- not run: no GPU"),
        (breaks, 3, 4, "3 of 4 FAILED: stopped by an error: it broke"),
        (misses_then_lacks, 3, 4, "2 of 3 FAILED: one: b, at [1]"),
    ],
)
def test_a_row_passes_only_if_it_ran_counted_enough_and_missed_nothing(
    run, least, code, line, monkeypatch, capsys
):
    assert main(with_row(monkeypatch, run, least)) == code
    assert capsys.readouterr().out.splitlines()[0].split() == ["later", *line.split()]


def test_a_row_that_did_not_run_is_never_counted_and_fails_only_a_strict_gate(monkeypatch, capsys):
    monkeypatch.setitem(runner.CHECKS, "fine", Check("fine", "a claim", 1, passes))
    command = [*with_row(monkeypatch, lacks, 3), "FINE", "--json"]
    assert main(command) == 0
    row = json.loads(capsys.readouterr().out)["rows"][1]
    assert (row["passed"], row["total"], row["not_run"], row["tallies"]) == (0, 3, "no GPU", [])
    assert main([*command, "--strict"]) == 5
    assert not bankml.run_gate(only=["fine", "later"]).passed


def test_each_missing_thing_is_named(monkeypatch, tmp_path):
    def reason(row, source=TINY, **options):
        return bankml.run_gate(source, 1, row, progress=False, **options).rows[row].not_run

    assert "no kernel named 'absent'" in reason("rope", kernels={"rope": "absent"})
    for row in "dot product", "whole model", "greedy":
        assert "F16 has no exact kernel" in reason(row, "synthetic:tiny-llama:F16")
    monkeypatch.setenv("BANKML_VECTORS", str(tmp_path / "absent"))
    assert "not a folder" in reason("chat template")
    monkeypatch.delenv("BANKML_LLAMA_SERVER", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "llama-server is not on PATH" in reason("chat template")
    monkeypatch.setattr(reference, "available", lambda: False)
    assert "pip install" in reason("guard")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"only": "rop"}, "no row 'rop'; its rows are guard, tokenizer"),
        ({"only": []}, "no row"),
        ({"threads": 0}, "threads must be"),
        ({"source": "absent.gguf"}, "no such file"),
        ({"kernels": {"blk.0.*": "fast"}}, "by format or by op"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(arguments, cause):
    with pytest.raises(BankmlError, match=cause):
        bankml.run_gate(**arguments)


def test_the_export_keeps_names_as_text_and_can_be_loaded(monkeypatch, tmp_path):
    with_row(monkeypatch, passes)
    result = bankml.run_gate(only="later")
    page = BeautifulSoup(result.export(tmp_path).read_text(), "html.parser")
    assert r"<b>one</b> | two\x1b[2J" in [cell.text for cell in page("td")]
    assert "&lt;b&gt;one&lt;/b&gt; \\| two" in (tmp_path / "gate.md").read_text()
    assert GateResult.load(tmp_path) == result


def test_the_page_marks_failures_and_names_the_rows_left_out(tmp_path):
    result = GateResult(replace(GateResult.load(SAMPLE).record, left_out=("rope", "whole model")))
    page = BeautifulSoup(result.export(tmp_path).read_text(), "html.parser")
    assert [row.td.text for row in page.select("tr.failed")] == ["rms norm", "rms norm"]
    assert page.find("dt", string="Left out").find_next("dd").text == "rope, whole model"
    markdown = (tmp_path / "gate.md").read_text()
    assert "| **rms norm** | **FAILED** | **396 of 400** |" in markdown
    assert "**Left out:** rope, whole model" in markdown


def test_the_version_1_sample_opens(tmp_path):
    result = GateResult.load(SAMPLE)
    assert result.table["status"].tolist() == ["not run", "FAILED", "passed"]
    assert result.verdict.startswith("1 of 3 rows passed. Failed: rms norm. Not run: chat template.")
    notices = [notice.text for notice in BeautifulSoup(result._repr_html_(), "html.parser")("strong")]
    assert notices[:3] == ["Failed.", "chat template: not run.", "rms norm: FAILED."]
    assert notices[3:] == ["Other kernels.", "Synthetic weights."]
    saved = tmp_path / "gate.json"
    saved.write_bytes(b"\xef\xbb\xbf" + SAMPLE.read_bytes().replace(b"\n", b"\r\n"))
    assert GateResult.load(saved) == result
    for content, cause in [
        (SAMPLE.read_bytes().replace(b'"version": 1', b'"version": 2'), "version 2 gate record"),
        (SAMPLE.read_bytes()[:-20], "Invalid JSON"),
        (b"\xff\xfe{", "not UTF-8"),
    ]:
        saved.write_bytes(content)
        with pytest.raises(BankmlError, match=cause):
            GateResult.load(saved)


@pytest.mark.slow
def test_a_large_model_passes_on_few_of_llama_cpps_tokens(monkeypatch):
    fed, feed = [], LlamaCpp.feed
    monkeypatch.setattr(LlamaCpp, "feed", lambda self, ids: fed.extend(ids) or feed(self, ids))
    monkeypatch.setattr(generation_rows, "_LARGE_WEIGHTS", 0)
    monkeypatch.setattr(checks, "SMALL_SOURCES", ())
    rows = "whole model", "greedy", "seeded sampling"
    assert bankml.run_gate("synthetic:tiny-qwen3:Q1_0", 1, rows, progress=False).passed
    assert 1200 < len(fed) < 1450
