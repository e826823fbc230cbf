"""Telling bankml's files from others' that are much like them, and what stays when a model is removed."""

import json
import os
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import llama_cpp
import nbformat
import pytest
from matplotlib.figure import Figure
from nbconvert import HTMLExporter

import bankml
from bankml import BankmlError, GateResult, Plan, Run, outputs
from bankml.gate.result import FILES as GATE_FILES
from bankml.gguf import open_model, resolve_source
from bankml.hub.imported import imported_names, models_folder
from bankml.persona import author
from bankml.report.frames import to_csv
from bankml.report.run import FILES, TABLES
from support.bench import made_up_record
from support.gguf_files import write_checkpoint
from support.history import SAMPLES, command
from support.hub import file_source, sha256
from support.persona import contents
from support.stored_reports import unpack

NOT_OURS = "that bankml wrote"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BANKML_MODELS", str(tmp_path / "models"))


def test_an_earlier_releases_report_can_be_written_again_even_with_windows_line_ends():
    folders = list(unpack(Path("stored")).iterdir())
    for path in *Path("stored/full").iterdir(), *Path("stored/gate").iterdir():
        Path(path.name).write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    for folder in *folders, Path():
        outputs.check([*FILES.outputs(folder).values(), *GATE_FILES.outputs(folder).values()])


@pytest.mark.parametrize("path", ["stored/full", SAMPLES / "run-gpu-v1.json"])
def test_every_table_of_a_full_run_is_known(path):
    unpack(Path("stored"))
    run = Run.load(path)
    for name in TABLES:
        Path(f"{name}.csv").write_bytes(to_csv(run.table(name).assign(model='a, "b"', synthetic=False)))
    FILES.check(Path())
    Path("ab.csv").write_text(Path("ab.csv").read_text().replace("\n", ",my notes\n"))
    with pytest.raises(BankmlError, match=NOT_OURS):
        FILES.check(Path())


def test_notes_under_a_report_and_an_edited_or_separate_plan_are_the_users():
    run, gate = Run(made_up_record()), GateResult.load(SAMPLES / "gate-v1.json")
    Plan.load(SAMPLES / "plan-v1.json").save("saved/plan.json")
    edited = shutil.copytree(unpack(Path("stored")) / "full", Path("edited")) / "plan.json"
    replace(Run.load(edited.parent).plans["fast"], threads=7).save(edited)
    with gate.export("noted").with_suffix(".md").open("a") as markdown:
        markdown.write("\nAsk Ada about the third row.\n")
    before = contents(Path())
    for result, folder in (run, "saved"), (run, "edited"), (gate, "noted"):
        with pytest.raises(BankmlError, match=NOT_OURS):
            result.export(folder)
    assert contents(Path()) == before


def test_a_report_made_again_in_place_leaves_its_inputs(capsys, monkeypatch):
    plan, record = Plan.load(SAMPLES / "plan-v1.json"), made_up_record()
    Run(replace(record, plans={"fast": plan})).export("out")
    Path("out/run.json").write_text(
        text := json.dumps(json.loads(Path("out/run.json").read_text()), indent=1)
    )
    Path("out/report.md").unlink()
    command(capsys, "runs", "export", "out", "--out", "out")
    assert (Path("out/run.json").read_text(), Path("out/report.md").exists()) == (text, True)
    monkeypatch.setattr("bankml.cli.bench.load", lambda *_, **__: None)
    monkeypatch.setattr("bankml.cli.bench.benchmark", lambda *_, **__: Run(record))
    words = "bench", "any", "--plan", "out/plan.json", "--out", "out", "--no-store"
    assert "it is the input" in command(capsys, *words, "--threads", 1, status=1)
    command(capsys, *words)
    assert (Plan.load("out/plan.json"), Run.load("out").record) == (plan, record)


def test_two_outputs_cannot_share_a_file(capsys):
    assert "also the output" in command(capsys, "bench", "any", "--jsonl", "r", "--freeze", "./r", status=1)
    words = "sweep", "synthetic:tiny-llama:Q8_0", "--wait", 0, "--store", "s", "--out", "s"
    assert "it is the input" in command(capsys, *words, status=1)


def test_other_programs_files_of_the_same_kind_are_refused(capsys):
    shutil.copy(SAMPLES / "llama-bench.json", ".")
    Figure((9.6, 4.8)).savefig("plot.png", dpi=150)
    nbformat.write(notebook := nbformat.v4.new_notebook(), "book.ipynb")
    Path("book.html").write_text(HTMLExporter().from_notebook_node(notebook)[0])
    with closing(sqlite3.connect("places.sqlite")) as connection:
        connection.execute("CREATE TABLE bookmarks (url)")
    before = contents(Path())
    for words in (
        ("runs", "export", SAMPLES / "llama-bench.json", "--out", "."),
        ("quality", "a", "b", "--plot", "plot.png"),
        ("export", "book.ipynb"),
        ("runs", "import", SAMPLES / "run-v1.json", "--store", "places.sqlite"),
        ("persona", "publish", SAMPLES / "persona-v1", "--store", "places.sqlite"),
    ):
        assert NOT_OURS in command(capsys, *words, status=1)
    assert contents(Path()) == before


def test_a_script_is_replaced_after_its_persona_changes_but_not_after_rows_are_added():
    author({"name": "A", "system": 'Say "hi".\n', "voice": ["Größe\u2028"]}, out="script.jsonl")
    for pairs in [("a", "b")], [("c", "d")]:
        assert author({"name": "B"}, pairs, "script.jsonl").jsonl == Path("script.jsonl").read_bytes()
    voiced = {"name": "B", "voice": ["Hello."]}
    Path("more.jsonl").write_bytes(author(voiced).jsonl + Path("script.jsonl").read_bytes())
    with pytest.raises(BankmlError, match=NOT_OURS):
        author(voiced, out="more.jsonl")


def quantised_by_llama_cpp(source, out, file_type):
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.nthread, options.allow_requantize = file_type, 1, True
    assert llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(out), options) == 0


def test_a_model_is_replaced_only_if_bankml_converted_it(capsys, monkeypatch):
    for seed, name in enumerate(["theirs.gguf", "retrained.gguf"]):
        source = resolve_source(f"synthetic:tiny-llama:F16:{seed}", progress=False)
        quantised_by_llama_cpp(source, name, llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0)
    with monkeypatch.context() as release:
        release.setattr("bankml.gguf.writer.marked", lambda metadata: metadata, raising=False)
        command(capsys, "convert", "theirs.gguf", "out.gguf", "--format", "Q4_0")
    for source in "theirs.gguf", "retrained.gguf":
        command(capsys, "convert", source, "out.gguf", "--format", "F16")
    quantised_by_llama_cpp("out.gguf", "derived.gguf", llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0)
    quantised_by_llama_cpp("theirs.gguf", "sibling.gguf", llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0)
    before = contents(Path())
    for out in "retrained.gguf", "derived.gguf", "sibling.gguf":
        assert NOT_OURS in command(capsys, "convert", "theirs.gguf", out, status=1)
    assert contents(Path()) == before


@pytest.mark.slow
def test_a_checkpoints_conversion_is_known_without_a_mark_that_would_change_its_hash(capsys):
    write_checkpoint(Path("checkpoint"))
    for format in "F16", "Q8_0":
        command(capsys, "convert", "checkpoint", "checkpoint/model.gguf", "--format", format)
    assert not [key for key in open_model("checkpoint/model.gguf").metadata if key.startswith("bankml")]


def test_a_users_file_outlasts_the_removal_and_the_next_import_of_its_model(capsys):
    content = resolve_source("synthetic:tiny-qwen3:Q1_0", progress=False).read_bytes()
    with file_source({"tiny.gguf": content}) as source:
        model = bankml.pull(url := f"{source.url}/tiny.gguf", sha256=sha256(content))
        assert NOT_OURS in command(capsys, "convert", "synthetic:tiny-llama:Q8_0", model.path, status=1)
        mine = {"notes/today.md": b"mine", "tiny-finetuned.gguf": content}
        (model.path.parent / "notes").mkdir()
        for name, own in mine.items():
            (model.path.parent / name).write_bytes(own)
        assert "tiny-finetuned.gguf" in command(capsys, "models", "remove", "tiny")
        assert (contents(model.path.parent), imported_names()) == (mine, [])
        model.path.write_text("mine too")
        with pytest.raises(BankmlError, match=NOT_OURS):
            bankml.pull(url, sha256=sha256(content))
        assert len(source.starts) == 1
        model.path.unlink()
        assert bankml.pull(url, sha256=sha256(content)).path.read_bytes() == content
    assert contents(model.path.parent).items() > mine.items()


def test_every_shard_is_removed_and_another_programs_folder_is_not(capsys):
    record = json.loads((SAMPLES / "imported-v1.json").read_text()) | {"file": "m-00001-of-00002.gguf"}
    for name, text in {
        "sample/model.json": json.dumps(record),
        "sample/m-00001-of-00002.gguf": "1",
        "sample/m-00002-of-00002.gguf": "2",
        "tfjs/model.json": '{"format": "layers-model"}',
    }.items():
        (models_folder() / name).parent.mkdir(parents=True, exist_ok=True)
        (models_folder() / name).write_text(text)
    assert NOT_OURS in command(capsys, "models", "remove", "sample", "tfjs", status=1)
    assert [path.name for path in models_folder().glob("[!.]*/**/*")] == ["model.json"]
    assert not (models_folder() / "sample").exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_root_leaves_a_file_with_its_owner():
    Path("plan.json").touch()
    os.chown("plan.json", 1234, 5678)
    Plan.load(SAMPLES / "plan-v1.json").save("plan.json")
    assert (Path("plan.json").stat().st_uid, Path("plan.json").stat().st_gid) == (1234, 5678)
