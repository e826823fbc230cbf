"""Damaged models, full disks, kills, and names that are meant to be run."""

import csv
import json
import os
import re
import resource
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt

import bankml
from bankml import BankmlError, History, Run
from bankml.cli import main
from bankml.gguf import guard, resolve_source
from bankml.persona import publish, restore
from support.engine import edited
from support.persona import SAMPLES, contents

pytestmark = pytest.mark.slow
TINY = "synthetic:tiny-llama:Q8_0"
HOSTILE = (
    '=HYPERLINK("x");@SUM(1) <script>a()</script><img src=x onerror=a()> [l](x.example) |`\x1b[2J $\\frac{$'
)


@pytest.mark.parametrize("source", ["synthetic:tiny-qwen3:Q1_0", "synthetic:tiny-lfm2:Q8_0"])
def test_damaged_models_never_crash_hang_or_take_a_gigabyte(source, tmp_path):
    command = [sys.executable, "-P", Path(__file__).parent / "support/fuzz.py", source, "0", "400", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    outcomes = json.loads(done.stdout)
    assert set(outcomes) == {"refuse", "need_more", "refused later", "ran"}
    assert outcomes["ran"] > 20


@contextmanager
def room_for(nbytes):
    """No file can grow past this, which a writer cannot tell from a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def another_run(number):
    return Run(replace(Run.load(SAMPLES / "run-v1.json").record, seconds=float(number)))


def test_a_full_disk_is_named_and_costs_nothing_that_was_there(tmp_path, capsys):
    source, model, history = resolve_source(TINY), tmp_path / "model.gguf", History(tmp_path / "runs.sqlite")
    model.write_bytes(b"old")
    another_run(1).export(tmp_path / "report")
    history.add(another_run(1))
    before, second = contents(tmp_path), another_run(2)
    with room_for(4096):
        assert main(["convert", str(source), str(model), "--format", "Q4_0"]) == 1
        with pytest.raises(BankmlError, match=r"cannot write .*run\.json"):
            second.export(tmp_path / "report")
        with pytest.raises(BankmlError, match="cannot use the store"):
            history.add(second)
        with pytest.raises(BankmlError, match="cannot use the store"):
            publish(SAMPLES / "persona-v1", tmp_path / "runs.sqlite")
    with room_for(1000), pytest.raises(BankmlError, match="cannot write"):
        restore("Keeper", tmp_path / "copy", SAMPLES / "persona-store-v1.sqlite")
    assert "cannot write" in capsys.readouterr().err
    assert len(history.runs()) == 1
    assert contents(tmp_path) == before


WRITER = """
import sys, itertools, dataclasses, bankml, bankml.cli
kind, source, sample, out = sys.argv[1:]
record = bankml.Run.load(sample).record
for number in itertools.count(1):
    run = bankml.Run(dataclasses.replace(record, seconds=float(number)))
    if kind == "convert":
        bankml.cli.main(["convert", source, out + "/model.gguf", "--format", "Q4_0"])
    else:
        run.export(out) if kind == "export" else bankml.History(out + "/runs.sqlite").add(run)
    print("done", flush=True)
"""


@pytest.mark.parametrize(
    ("kind", "sign"), [("convert", ".*.partial"), ("export", ".*.partial"), ("store", "*-journal")]
)
def test_a_kill_in_the_middle_of_a_write_leaves_whole_files(kind, sign, tmp_path):
    command = [sys.executable, "-c", WRITER, kind, resolve_source(TINY), SAMPLES / "run-v1.json", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as writer:
        assert "done\n" in writer.stdout
        deadline = time.monotonic() + 60
        # Frozen first, as a write that has been seen may end before a kill arrives.
        while time.monotonic() < deadline:
            if any(tmp_path.glob(sign)):
                writer.send_signal(signal.SIGSTOP)
                os.waitpid(writer.pid, os.WUNTRACED)
                if any(tmp_path.glob(sign)):
                    break
                writer.send_signal(signal.SIGCONT)
        writer.kill()
    assert any(tmp_path.glob(sign)), "no write was cut"
    if kind == "convert":
        assert guard.inspect(tmp_path / "model.gguf").verdict == "play"
    elif kind == "export":
        assert Run.load(tmp_path).record.seconds >= 1
        assert (tmp_path / "report.html").read_text().rstrip().endswith("</html>")
    else:
        history = History(tmp_path / "runs.sqlite")
        stored = history.runs()["id"]
        assert sorted(history.load(id).record.seconds for id in stored) == list(range(1, len(stored) + 1))
        assert history.add(another_run(10**6))


def test_a_hostile_model_name_stays_text_in_every_report(tmp_path, capsys):
    model, out = edited(TINY, tmp_path / "m.gguf", {"general.name": HOSTILE}), tmp_path / "out"
    quick, engine = {"quick": True, "rounds": 1, "progress": False}, bankml.load(model, threads=1)
    run = bankml.benchmark(engine, only=["token", "matmuls"], depth=4, **quick)
    race = bankml.race(bankml.ladder("Q8_0")[-1], model=model, ladder=False, **quick)
    gate = bankml.run_gate(model, 1, "embedding", progress=False)
    for name, result in {"run": run, "race": race, "gate": gate}.items():
        result.export(out / name)
    store = str(tmp_path / "runs.sqlite")
    (id,) = History(store).add(run)
    quality = bankml.quality(engine, [engine.with_kernels("reference")], window=32, windows=2, progress=False)
    shown = [run, race, gate, engine, quality, bankml.compare(run, run), bankml.diverge(engine, engine, [1])]
    for words in (
        ["runs", "list", "--store", store],
        ["runs", "show", id, "--store", store],
        ["inspect", str(model)],
    ):
        assert main(words) == 0
    for format in "text", "markdown":
        assert main(["compare", id, id, "--store", store, "--format", format]) == 0
    assert (
        main(
            [
                "sweep",
                str(model),
                "--quick",
                "--threads",
                "1",
                "--depths",
                "4",
                "--store",
                store,
                "--out",
                str(out / "sweep"),
            ]
        )
        == 0
    )
    printed = "".join([*capsys.readouterr(), *map(repr, shown)])
    assert "HYPERLINK" in printed
    assert "\x1b[2J" not in printed

    render = MarkdownIt().enable("table").render
    pages = [each._repr_html_() for each in shown] + [path.read_text() for path in out.rglob("*.html")]
    pages += [render(path.read_text()) for path in out.rglob("*.md")]
    assert sum("HYPERLINK" in page for page in pages) >= 10
    for page in pages:
        assert not BeautifulSoup(page, "html.parser").select('script, a:not([href^="#"]), [onerror]')
    for path in out.rglob("*.csv"):
        for delimiter in ",;":
            cells = [
                cell for row in csv.reader(path.read_text().splitlines(), delimiter=delimiter) for cell in row
            ]
            assert not [cell for cell in cells if re.match(r"\s*[=@+]", cell)], path
