"""`--kernels mine.py:NAME` in every command, and that nothing but the user's own word runs a file."""

import io
import json
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import requests

import bankml
from bankml import BankmlError
from bankml.cli import main
from bankml.cli.kernel_choices import request_of
from bankml.conformance.kernel_files import KernelFile
from bankml.history.cell import run_cell
from bankml.history.worklist import grid
from bankml.matmul.tuned import Winner, save_winners
from support.engine import HELLO, TINY
from support.lab import IMPORTS, VECTORS, edited
from support.op_cells import CELLS
from support.server import post

pytestmark = pytest.mark.usefixtures("small_floor")
MARK = 'open("mark", "a").write("ran\\n")\nprint("not JSON")\n'
SWIGLU = CELLS["swiglu"].replace("def mine", "def Gated")
WRONG = edited(CELLS["swiglu"], "* up[token, i]", "").replace("def mine", "def wrong")
UNSAFE = edited(CELLS["swiglu"], "up[token, i]", "up[token, i + 1]").replace("def mine", "def unsafe")
OTHERS = (
    edited(VECTORS, '"Q8_0"', '"Q4_0"').replace("def mine", "def q4")
    + CELLS["convolution"].replace("def mine", "def conv")
    + "def helper(): ...\n"
)
FAST = "--quick", "--threads", "1", "--rounds", "1", "--prompt", "4", "--decode", "2", "--no-store"
COMMANDS = {
    "bench": ("bench", TINY, *FAST),
    "jsonl": ("bench", TINY, "--jsonl"),
    "chat": ("chat", TINY),
    "serve": ("serve", TINY, "--port", "0"),
    "quality": ("quality", TINY, "--window", "32", "--windows", "1"),
    "gate": ("gate", TINY),
    "sweep": ("sweep", TINY),
}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """As an editor on Windows leaves it, in a folder with an awkward name."""
    path = tmp_path_factory.mktemp("kernels") / "a=b My: files" / "Mine.py"
    path.parent.mkdir()
    text = IMPORTS + VECTORS + SWIGLU + WRONG + UNSAFE + OTHERS
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    return path


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(*words, typed=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        return main([*map(str, words)]), "".join(capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")  # the gate sets it
    for name in "STORE", "LOCK", "TUNING":
        monkeypatch.setenv(f"BANKML_{name}", str(tmp_path / name.lower()))
    Path("marks.py").write_text(MARK + IMPORTS + SWIGLU)
    before = signal.getsignal(signal.SIGTERM)  # `serve` sets it
    yield run
    signal.signal(signal.SIGTERM, before)


def named(file, name):
    return f"{name} (code {KernelFile(file, name).load().sha256[:12]})"


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_says_what_is_wrong_with_a_file(command, run, file):
    Path("syntax.py").write_text("x = 1\ndef f(:\n")
    Path("raises.py").write_text("x = 1\nx / 0\n")
    Path("exits.py").write_text("import sys\nsys.exit(0)\n")
    Path("binary.py").write_bytes(b"\n\n\xff\xfe")
    for choice, message in {
        "gone.py:mine": "gone.py: No such file",
        "marks.py": "as in mine.py:NAME",
        "marks.py:": "as in mine.py:NAME",
        ".:mine": "is not a Python file",
        "binary.py:mine": "not UTF-8",
        "syntax.py:mine": "syntax.py has a syntax error on line 2",
        "raises.py:mine": "raises.py failed on line 2: ZeroDivisionError",
        "exits.py:mine": "exits.py failed on line 2: SystemExit",
        f"{file}:gone": "has nothing named 'gone'; its kernels are mine, Gated",
        f"{file}:helper": "is a function, and not a kernel",
    }.items():
        status, said = run(*COMMANDS[command], "--kernels", choice)
        assert (status, message in said) == (1, True), said


@pytest.mark.parametrize("command", [name for name in COMMANDS if name != "sweep"])
def test_a_kernel_that_the_model_has_no_place_for_is_refused(command, run, file):
    status, said = run(*COMMANDS[command], "--kernels", f"{file}:q4")
    assert (status, "'q4'" in said, "Q4_0" in said) == (1, True, True), said


def test_a_file_may_import_its_neighbours_and_hides_no_library(run):
    Path("own").mkdir()
    Path("own/tables_beside.py").write_text("GAIN = 1")
    Path("own/numpy.py").write_text("from tables_beside import GAIN" + IMPORTS + SWIGLU)
    before = list(sys.path)
    assert KernelFile.named("own/numpy.py:Gated").load().op == "swiglu"
    assert (sys.path, sys.modules.pop("tables_beside").GAIN) == (before, 1)


def test_a_set_goes_under_a_files_kernel():
    assert request_of(["a.py:k", "blk.0.*=fast", "exact"]) == [{"*": "exact"}, "a.py:k", {"blk.0.*": "fast"}]
    assert request_of(["norm=d/a.py:k", "./a=b.py:k"]) == [{"norm": "d/a.py:k"}, "./a=b.py:k"]


@pytest.mark.slow
def test_a_benchmark_races_them_beside_a_set_and_times_no_wrong_one(run, file):
    choices = [f"{file}:{name}" for name in ("mine", "Gated", "wrong")]
    status, said = run(*COMMANDS["bench"], "--only", "end-to-end", "--kernels", "fast", *choices)
    record = bankml.Run.load("bankml-report").record
    ran = {entry.label: entry.kernels for race in record.races for entry in race.with_role("ours")}
    assert (status, list(ran)) == (1, ["fast", "mine", "Gated"]), said
    assert (ran["mine"]["Q8_0"], ran["Gated"]["swiglu"]) == ("mine", "Gated")
    assert ran["mine"]["swiglu"] == ran["fast"]["swiglu"] != "Gated"
    for name in "mine", "Gated":
        assert named(file, name) in said
        assert KernelFile(file, name).load().sha256 in Path("bankml-report/report.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "name", "message"),
    [
        ((*COMMANDS["bench"], "--only", "matmuls"), "Gated", "runs only in the whole model"),
        (COMMANDS["bench"], "unsafe", "is not safe to run"),
        (COMMANDS["chat"], "unsafe", "is not safe to run"),
        (COMMANDS["chat"], "conv", "is for convolution, which matches nothing"),
        (COMMANDS["jsonl"], "wrong", "gets no speed"),
        (("serve", TINY, "--benchmark"), "wrong", "gets no speed"),
    ],
)
def test_a_files_kernel_is_guarded_and_checked(words, name, message, run, file):
    status, said = run(*words, "--kernels", f"{file}:{name}")
    assert (status, message in said) == (1, True), said


@pytest.mark.slow
def test_chat_starts_on_them_and_swaps_back_by_name(run, file):
    choices = f"{file}:mine", "reference", f"blk.0.*={file}:Gated"
    typed = "Hello\n/kernels fast\n/kernels gated\n"
    status, said = run(*COMMANDS["chat"], "--max-tokens", "2", "--kernels", *choices, typed=typed)
    first, second, third = (line for line in said.splitlines() if "<Engine" in line)
    assert status == 0
    assert all(part in first for part in (named(file, "mine"), f"{named(file, 'Gated')}+reference"))
    assert ("code" in second, named(file, "Gated") in third) == (False, True)


@pytest.mark.slow
def test_quality_and_the_gate_name_them(run, file):
    status, said = run(*COMMANDS["quality"], "--kernels", f"{file}:mine", f"{file}:Gated")
    assert (status, said.count(named(file, "mine")), said.count(named(file, "Gated"))) == (0, 1, 1), said
    status, said = run(*COMMANDS["gate"], "--only", "swiglu", "--out", ".", "--kernels", f"{file}:wrong")
    assert status == (4 if bankml.reference.available() else 5), said
    assert json.loads(Path("gate.json").read_text())["kernels"] == {"swiglu": named(file, "wrong")}


@pytest.mark.slow
def test_serve_runs_the_file_once_and_never_for_a_request(run):
    script = "import sys; from bankml.cli import main; sys.exit(main())"
    words = "serve", "--port", "0", "--threads", "1", "--kernels", "fast", "marks.py:Gated", TINY
    with subprocess.Popen([sys.executable, "-c", script, *words], stdout=subprocess.PIPE, text=True) as child:
        try:
            url = child.stdout.readline().split()[-1]
            Path("marks.py").write_text(MARK + IMPORTS + SWIGLU + "# edited")
            body = {"messages": HELLO, "stream": False, "keep_alive": 0, "options": {"num_predict": 1}}
            for _ in range(2):  # the second loads the model again
                answer = requests.post(f"{url}/api/chat", json=body, timeout=120)
                assert (answer.status_code, '"Gated"' in answer.text) == (200, True)
        finally:
            child.terminate()
    assert Path("mark").read_text() == "ran\n"


@pytest.mark.slow
def test_a_sweep_measures_a_file_again_after_an_edit_and_a_resume_never_runs_it(run):
    words = "sweep", TINY, "--quick", "--threads", "1", "--depths", "0", "--out", "t.csv", "--kernels"
    status, said = run(*words, "marks.py:Gated", "fast")
    assert (status, named(Path("marks.py").absolute(), "Gated") in said) == (0, True), said
    assert pd.read_csv("t.csv").set_index("contender")["over_first"].dropna().index.tolist() == ["fast"]
    assert "Runs kept: 1" in run(*words, "marks.py:Gated", "fast")[1]
    (before,) = grid([TINY], ["marks.py:Gated"], [1], [0], True)
    Path("marks.py").write_text(MARK + IMPORTS + WRONG.replace("wrong", "Gated"))
    assert grid([TINY], ["marks.py:Gated"], [1], [0], True) != [before]
    assert "is not the code that the sweep began with" in run_cell(before.key).text
    Path("mark").unlink()
    Path("marks.py").write_text(MARK)
    assert "Runs kept: 0" in run(*words, "fast")[1]
    assert not Path("mark").exists()


@pytest.mark.slow
def test_a_plan_runs_a_kernel_only_from_the_command_lines_file(run):
    plan = bankml.load(TINY, {"blk.1.swiglu": "marks.py:Gated"}, 1).plan
    plan.save("plan.json")
    words = *COMMANDS["bench"], "--only", "end-to-end", "--plan", "plan.json"
    status, said = run(*words)
    assert (status, "--kernels FILE.py:NAME" in said) == (1, True)
    assert run(*words, "--kernels", "marks.py:Gated")[0] == 0
    assert [each.ops for each in bankml.Run.load("bankml-report").plans.values()] == [plan.ops]
    run("bench", TINY, "--jsonl", "r.jsonl", "--quick", "--plan", "plan.json", "--kernels", "marks.py:Gated")
    assert list(json.loads(Path("r.jsonl").read_text().splitlines()[0])["kernels_sha256"]) == ["swiglu Gated"]

    Path("mark").unlink()
    Path("marks.py").write_text(MARK)
    record = Path("bankml-report/run.json")
    record.write_text(record.read_text().replace('"Gated"', '"marks.py:Gated"'))
    for words in ("show", record), ("import", record), ("export", record, "--out", "again"):
        assert run("runs", *words)[0] == 0
    assert run(*COMMANDS["bench"], "--plan", "again/plan.json")[0] == 1
    assert not Path("mark").exists()


@pytest.mark.slow
def test_no_plan_tuning_chat_input_or_request_runs_a_file(run):
    choice, engine = "marks.py:Gated", bankml.load(TINY, threads=1)
    for custom in True, False:
        ops = [
            replace(op, kernel=choice, custom=custom) if op.op == "swiglu" else op for op in engine.plan.ops
        ]
        replace(engine.plan, ops=tuple(ops)).save("plan.json")
        with pytest.raises(BankmlError, match=r"no code is run from a plan.*--kernels FILE\.py:NAME"):
            bankml.load(TINY, plan="plan.json")
    status, said = run(*COMMANDS["chat"], typed=f"/kernels {choice}\n")
    assert (status, "only from a file that the command line names" in said) == (1, True)
    with bankml.serve(engine, port=0) as server:
        body = {
            "messages": HELLO,
            "stream": False,
            "kernels": choice,
            "options": {"kernels": choice, "num_predict": 1},
        }
        assert post(server, "/api/chat", body).status_code in (200, 400)
        assert post(server, "/api/chat", body | {"model": choice}).status_code in (400, 404)
    save_winners({"Q8_0": Winner(choice, 1, 1)})
    with pytest.raises(BankmlError, match="tune again"):
        bankml.load(TINY)
    assert not Path("mark").exists()
    assert engine.with_kernels(choice).kernel_names["swiglu"] == ["Gated"]
    assert Path("mark").exists()
