"""The rule for outputs, over every command and export that writes. Only the measuring is stood in for."""

import json
import os
import re
import shutil
import stat
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest

import bankml
from bankml import AbRun, BankmlError, GateResult, Plan, Run
from bankml.bench.records import to_json
from bankml.cli import main
from bankml.gguf import resolve_source
from bankml.history.archive import save_measured
from bankml.matmul.tuned import Winner, save_winners
from bankml.persona import Persona, author, publish, restore
from bankml.report.canvas import Plot
from bankml.scoring.texts import SAMPLE
from bankml.timing import Pace
from support.bench import made_up_record, made_up_whole_record
from support.history import SAMPLES
from support.lab import PLAIN, Notebook
from support.persona import TINY
from support.timeline import with_a_timeline

pytestmark = pytest.mark.usefixtures("small_floor")
ROOT = Path(__file__).parents[1]
PLAN, GATE = Plan.load(SAMPLES / "plan-v1.json"), GateResult.load(SAMPLES / "gate-v1.json")
RUN = Run(replace(with_a_timeline(made_up_record()), plans={"fast": PLAN}))
REPORT = "run.json", "plan.json", "trace.json", "report.md", "report.html", "ab.csv", "samples.csv"
AB, AB_FILES = AbRun.load(SAMPLES / "ab-v1.json"), ("ab.json", "ab.md", "ab.html", "speedups.csv")
GATE_FILES = "gate.json", "gate.md", "gate.html"
# Files of the same types as bankml's, as people have them.
OTHERS = {
    ".json": '{"version": 1, "model": "mine", "steps": ["write", "submit"]}\n',
    ".jsonl": '{"messages": [{"role": "system", "content": "Mine."}, {"role": "user", "content": "a"}, '
    '{"role": "assistant", "content": "b"}]}\n',
    ".md": "# Q8_0: my report\n\n| a | b |\n| --- | --- |\n| 1 | 2 |\n",
    ".html": '<!doctype html>\n<html lang="en"><body>bankml is fast</body></html>\n',
    ".py": '"""The Q8_0 kernel mine."""\n\nimport bankml\n',
    ".csv": "host,model,ms\nmine,large,3\n",
}


def cli(*words):
    """In a word, OUT stands for the output's path."""

    def run(out):
        if main([str(word).replace("OUT", str(out)) for word in words]) == 1:
            raise BankmlError("it failed")

    return run


def tune(out):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BANKML_TUNING", str(out))
        cli("bench", "model.gguf", "--tune", "--jsonl", "../tuned.jsonl")(out)


@cache
def standings():
    kernel = bankml.ladder("Q8_0")[-1]
    return bankml.race(kernel, model=TINY, ladder=False, quick=True, rounds=1, progress=False)


def race(out):
    standings().export(out)


@cache
def op_standings():
    return bankml.race(bankml.ladder("norm")[-1], ladder=False, rounds=1, progress=False)


def op_race(out):
    op_standings().export(out)


@cache
def mixed():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bankml.quantising.speeds._PACE", Pace(rounds=5))
        return bankml.mix(
            TINY, size="2MB", text=SAMPLE, formats="Q4_0", against=[], threads=1, progress=False
        )


def failed_race(out):
    (candidate,) = standings().candidates
    wrong = replace(candidate, check=replace(candidate.check, failures=("It is wrong",)))
    replace(standings(), candidates=(wrong,), record=None).export(out)


@dataclass(frozen=True)
class Writer:
    """`out` is a file, or else the folder of `files`. `reads` are inputs that `out` could be mistaken for."""

    write: Callable[[Path], object]
    out: str
    files: tuple[str, ...] = ()
    reads: tuple[str, ...] = ()
    in_place: bool = False

    @property
    def targets(self):
        return [Path(self.out, name) for name in self.files or ("",)]


PERSONA = "keeper/history.jsonl", "keeper/system.md"  # the second is empty
STORE = {"out": "store.sqlite", "in_place": True}
# By the start of a line of public_surface.txt, and after a # whatever tells two rows apart.
WRITERS = {
    "$ bankml ab": Writer(cli("ab", "before", "after", "--no-store", "--out", "OUT"), "out", AB_FILES),
    "$ bankml bench #--out": Writer(cli("bench", "model.gguf", "--no-store", "--out", "OUT"), "out", REPORT),
    "$ bankml bench #--jsonl": Writer(
        cli("bench", "model.gguf", "--frozen", "frozen.json", "--jsonl", "OUT"),
        "r.jsonl",
        (),
        ("frozen.json",),
    ),
    "$ bankml bench #--freeze": Writer(
        cli("bench", "model.gguf", "--frozen", "frozen.json", "--jsonl", "../r.jsonl", "--freeze", "OUT"),
        "new.json",
        reads=("model.gguf", "frozen.json"),
    ),
    "$ bankml bench #--tune": Writer(tune, "tuning.json", reads=("model.gguf",)),
    "$ bankml convert": Writer(cli("convert", "model.gguf", "OUT"), "new.gguf", reads=("model.gguf",)),
    "$ bankml export": Writer(cli("export", "book.ipynb", "--out", "OUT"), "page.html"),
    "$ bankml gate": Writer(cli("gate", "--out", "OUT"), "out", GATE_FILES),
    "$ bankml mix": Writer(
        cli("mix", "model.gguf", "OUT", "--size", "1kB"), "new.gguf", reads=("model.gguf",)
    ),
    "$ bankml mix #--plot": Writer(
        cli("mix", "model.gguf", "../m.gguf", "--size", "1kB", "--plot", "OUT"), "m.png"
    ),
    "$ bankml persona author": Writer(cli("persona", "author", "keeper", "OUT"), "s.jsonl", reads=PERSONA),
    "$ bankml persona publish": Writer(
        cli("persona", "publish", "keeper", "--store", "OUT"), **STORE, reads=PERSONA
    ),
    "$ bankml persona score": Writer(
        cli("persona", "score", "keeper", "--answers", "answers.csv", "--out", "OUT"),
        "score.json",
        reads=("answers.csv", *PERSONA),
    ),
    "$ bankml quality": Writer(cli("quality", "a", "b", "--text", "answers.csv", "--plot", "OUT"), "q.png"),
    "$ bankml runs export": Writer(cli("runs", "export", "given.json", "--out", "OUT"), "out", REPORT),
    "$ bankml runs export #ab": Writer(
        cli("runs", "export", SAMPLES / "ab-v1.json", "--out", "OUT"), "out", AB_FILES
    ),
    "$ bankml runs export #llama-bench": Writer(
        cli("runs", "export", SAMPLES / "llama-bench.json", "--out", "OUT"), "out", ("llama-bench.json",)
    ),
    "$ bankml runs import": Writer(cli("runs", "import", "given.json", "--store", "OUT"), **STORE),
    "$ bankml sweep": Writer(
        cli("sweep", "model.gguf", "--store", "../sweep.sqlite", "--out", "OUT"), "t.csv", (), ("model.gguf",)
    ),
    "AbRun.export": Writer(AB.export, "out", AB_FILES),
    "GateResult.export": Writer(GATE.export, "out", GATE_FILES),
    "History.add": Writer(lambda out: bankml.History(out).add(RUN), **STORE),
    "Imatrix.save": Writer(bankml.Imatrix.load(SAMPLES / "imatrix-v1.gguf").save, "imatrix.gguf"),
    "Mix.convert": Writer(lambda out: mixed().convert(out), "mix.gguf"),
    "Mix.save_recipe": Writer(lambda out: mixed().save_recipe(out), "recipe.txt"),
    "Plan.save": Writer(PLAN.save, "plan.json"),
    "Saveable.save": Writer(lambda out: Notebook(PLAIN)["mine"].save(out), "mine.py"),
    "Run.export": Writer(RUN.export, "out", REPORT),
    "Standings.export": Writer(race, "out", ("race.md", "race.html", "samples.csv")),
    "Standings.export #op": Writer(op_race, "out", ("race.md", "race.html", "samples.csv")),
    "Standings.export #failed": Writer(failed_race, "out", ("race.md", "race.html", "samples.csv")),
    "bankml.convert": Writer(
        lambda out: bankml.convert("model.gguf", out), "new.gguf", reads=("model.gguf",)
    ),
    "bankml.persona.author": Writer(
        lambda out: author("keeper", "old.jsonl", out), "s.jsonl", reads=("old.jsonl", *PERSONA)
    ),
    "bankml.persona.publish": Writer(lambda out: publish("keeper", out), **STORE, reads=PERSONA),
}
PUBLISHED = SAMPLES / "persona-store-v1.sqlite"
# Each makes a folder, in which it replaces nothing: not even a file of its own.
MAKERS = {
    "$ bankml lab": (cli("lab", "OUT", "--copy-only"), "01-tour.ipynb"),
    "$ bankml persona create": (cli("persona", "create", "OUT", "keeper"), "notes.md"),
    "$ bankml persona restore": (
        cli("persona", "restore", "Keeper", "OUT", "--store", PUBLISHED),
        "notes.md",
    ),
    "Persona.create": (lambda out: Persona.create(out, "keeper"), "notes.md"),
    "bankml.persona.restore": (lambda out: restore("Keeper", out, PUBLISHED), "notes.md"),
}
# These write only in a model's or a persona's own folder; test_outputs_kinds.py and test_persona_* hold them.
IN_THEIR_OWN_FOLDERS = "pull", "models remove", "chat", "persona note", "persona commit"
READERS = (
    *("calibrate", "compare", "gpu", "inspect", "serve", "runs", "runs list", "runs show", "persona"),
    *("models", "models catalogue", "models list", "models verify"),
    *(f"persona {action}" for action in ("deploy", "load", "mint", "prove", "search", "show", "verify")),
    "persona verify-proof",
)


@pytest.fixture
def work(tmp_path, monkeypatch):
    """Goes to a folder of inputs, and returns a list that gains an item whenever long work would start."""
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    shutil.copy(resolve_source(TINY, progress=False), "model.gguf")
    shutil.copytree(SAMPLES / "persona-v1", "keeper")
    shutil.copy(ROOT / "data/frozen-smollm2-135m-f16.json", "frozen.json")
    Path("given.json").write_bytes(to_json(RUN.record))
    Path("answers.csv").write_text("inquiry,before,after\nWho?,A model,I am Keeper\n")
    author("keeper", out="old.jsonl")
    shown = nbformat.v4.new_output("display_data", {"text/html": "<script>1</script>"})
    nbformat.write(
        nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("1", outputs=[shown])]), "book.ipynb"
    )
    started = []

    def sweep(sweep, *_):
        save_measured(sweep.store, made_up_whole_record(), "host", sweep.name, f"{sweep.cells[0].key} setup")

    for name, stand_in in {
        "cli.ab.ab": lambda *_, **__: AB,
        "cli.bench.benchmark": lambda *_, **__: RUN,
        "cli.bench.tune": lambda *_: save_winners({"Q8_0": Winner("reference", 1, 1)}) or [],
        "cli.gate.run_gate": lambda *_: GATE,
        "cli.quality.quality": lambda *_, **__: SimpleNamespace(plot=lambda: Plot((4.8, 1))),
        "cli.requests.load": lambda *_, **__: None,
        "bench.device.requests": lambda *_: [json.loads((SAMPLES / "requests-v1.jsonl").read_text())],
        "cli.sweep.run_sweep": sweep,
        "cli.convert.convert": bankml.convert,
        "cli.mix.mix": lambda *_, **__: mixed(),
    }.items():
        monkeypatch.setattr(
            f"bankml.{name}", lambda *a, stand_in=stand_in, **k: started.append(1) or stand_in(*a, **k)
        )
    monkeypatch.setenv("OMP_WAIT_POLICY", os.environ.get("OMP_WAIT_POLICY", "passive"))  # the gate sets it
    return started


def state():
    """Of every file here. A file that was written again, even with the same bytes, has another."""
    statuses = {path: path.lstat() for path in Path().rglob("*") if not path.is_dir()}
    return {path: (s.st_ino, s.st_mode, s.st_size, s.st_mtime_ns) for path, s in statuses.items()}


def assert_refused(write, out, cause, work, capsys):
    before = state()
    work.clear()
    with pytest.raises(BankmlError) as caught:
        write(Path(out))
    assert re.search(cause, capsys.readouterr().err + str(caught.value))
    assert (state(), work) == (before, [])


each_writer = pytest.mark.parametrize("writer", WRITERS.values(), ids=WRITERS)


@each_writer
def test_a_file_that_is_not_bankmls_is_refused_before_any_work(writer, work, capsys):
    for target in writer.targets:
        target.parent.mkdir(exist_ok=True)
        for content in "x", OTHERS.get(target.suffix, "PK\3\4 a thesis" * 99):
            target.write_text(content)
            assert_refused(writer.write, writer.out, f"{target.name}: .*not a", work, capsys)
        target.unlink()
        target.symlink_to(Path("keeper/generations.jsonl").absolute())  # bankml's, but of another kind
        assert_refused(writer.write, writer.out, f"{target.name}: ", work, capsys)
        target.unlink()


@pytest.mark.parametrize("name", [name for name, writer in WRITERS.items() if writer.reads])
def test_an_input_is_refused_under_every_name(name, work, capsys):
    writer = WRITERS[name]
    Path("there").symlink_to(".")
    for read in map(Path, writer.reads):
        Path("soft").symlink_to(read)
        for spelling in read, read.absolute(), "keeper/.." / read, "there" / read, "soft":
            assert_refused(writer.write, spelling, "it is the input", work, capsys)
        Path("hard").hardlink_to(read)
        assert_refused(writer.write, "hard", "it is the input", work, capsys)
        Path("soft").unlink()
        Path("hard").unlink()


@pytest.mark.slow
@each_writer
def test_its_own_output_is_replaced_through_a_link_and_keeps_its_mode(writer, work, capsys):
    writer.write(Path(writer.out))
    Path("real").mkdir()
    for target in writer.targets:
        real = target.rename(Path("real", target.name)).absolute()
        target.symlink_to(real)
        real.chmod(0o400)
    assert_refused(writer.write, writer.out, "read-only", work, capsys)
    for real in Path("real").iterdir():
        real.chmod(0o600)
        os.utime(real, (0, 0))
    if not writer.in_place:
        Path("twin").hardlink_to(writer.targets[-1].resolve())
        assert_refused(writer.write, writer.out, "hard link", work, capsys)
        Path("twin").unlink()
    writer.write(Path(writer.out))
    for target in writer.targets:
        assert (target.is_symlink(), stat.S_IMODE(target.stat().st_mode)) == (True, 0o600)
        # A store, or a run.json, that holds the run already has no need to change.
        assert target.stat().st_mtime or writer.in_place or target.name in {"run.json", "ab.json"}


@each_writer
def test_a_pipe_and_an_open_stream_are_refused(writer, work, capsys):
    target = writer.targets[-1]
    target.parent.mkdir(exist_ok=True)
    os.mkfifo(target)
    assert_refused(writer.write, writer.out, "a pipe", work, capsys)
    target.unlink()
    with Path("log").open("a") as log:
        target.symlink_to(f"/dev/fd/{log.fileno()}")  # as /dev/stdout is, after >> log
        assert_refused(writer.write, writer.out, "open stream", work, capsys)


@pytest.mark.parametrize("name", MAKERS)
def test_a_new_folder_replaces_nothing(name, work):
    make, file = MAKERS[name]
    make(Path("new"))
    assert Path("new", file).exists()
    Path("new", file).write_text("mine")
    before = state()
    with suppress(BankmlError):
        make(Path("new"))
    assert state() == before


def test_whatever_writes_is_in_the_table():
    """test_public_surface.py holds that list to the code."""
    lines = (ROOT / "tests/public_surface.txt").read_text().splitlines()
    tabled = {name.partition(" #")[0] for name in (*WRITERS, *MAKERS)}
    commands = {re.match(r"\$( [a-z][\w-]*)+", line)[0] for line in lines if line.startswith("$")}
    assert commands - tabled == {f"$ bankml {name}" for name in (*READERS, *IN_THEIR_OWN_FOLDERS)}
    writes = re.compile(r"\.(export|save|convert|write)\w*\(|[( ](out|folder)[,)=]| --out\b| OUT\b")
    named = {re.match(r"\$( [a-z][\w-]*)+|[\w.]+", line)[0] for line in lines if writes.search(line)}
    assert named - tabled == {"bankml.persona.Persona"}


def test_nothing_else_writes_without_the_rule():
    writes = re.compile(r"(?<!def )\b(atomic_write|write_gguf|write_text|write_bytes|rmtree|unlink)\(")
    found = {
        path.relative_to(ROOT / "bankml").with_suffix("").as_posix()
        for path in (ROOT / "bankml").rglob("*.py")
        if writes.search(path.read_text())
    }
    assert found <= {
        *("files", "outputs"),
        *(
            "gguf/writer",
            "hub/convert",
            "hub/synthetic",
            "hub/sources",
            "hub/cache",
            "hub/hugging_face",
        ),  # the cache; `convert` checks first
        *("hub/download", "hub/importing", "persona/folder", "persona/ledger"),  # in their own folders
        *("gguf/importance", "report/mix", "quantising/journal"),  # two check first, and one is the cache
        "reference/llama_quantize",
        # In temporary folders.
        *(
            "gate/guard_row",
            "gate/text_rows",
            "persona/gate_rows",
            "reference/llama_server",
            "store/throwaway",
        ),
    }
