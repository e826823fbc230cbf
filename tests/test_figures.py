"""The README's and the manual's tables against the committed records, and the tool that writes them."""

import importlib.util
import json
import re
import shutil
from pathlib import Path

import pytest

from bankml import Run
from bankml_kernels.formats.registry import RECORDS
from support.stored_reports import stored_run, unpack

ROOT = Path(__file__).parents[1]
_spec = importlib.util.spec_from_file_location("figures", ROOT / "tools/figures.py")
figures = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(figures)

TRAINED, SYNTHETIC = figures.BENCHMARKS[3:5]


def test_the_committed_pages_say_what_the_records_do():
    for path, text in figures.pages(ROOT).items():
        assert path.read_text(encoding="utf-8") == text, "run `make tables`"


def test_the_committed_reports_are_small_and_all_in_the_set():
    files = [path for path in (ROOT / "reports").rglob("*") if path.is_file()]
    records = {figures.record_path(ROOT, name) for name in figures.NAMES}
    assert {path for path in files if path.suffix != ".md"} == records
    assert sum(path.stat().st_size for path in files) < 5e6


def test_no_speed_ratio_is_typed_into_the_readme():
    prose = re.sub(r"<!-- figures.*?<!-- end -->", "", (ROOT / "README.md").read_text("utf-8"), flags=re.S)
    assert re.findall(r"\d(?:x\b| times)", prose) == []


def test_every_format_with_a_tuned_kernel_is_raced():
    assert set(RECORDS) - set(figures.FORMATS) <= {"F32"}


@pytest.fixture
def root(tmp_path, monkeypatch):
    """A checkout whose set is two stored models, one format and a gate."""
    monkeypatch.setattr(figures, "BENCHMARKS", (TRAINED, SYNTHETIC))
    monkeypatch.setattr(figures, "FORMATS", ("Q8_0",))
    monkeypatch.setattr(figures, "NAMES", (TRAINED.name, SYNTHETIC.name, "Q8_0", "gate"))
    stored = unpack(tmp_path / "stored")
    sources = "full/run.json", "peer/run.json", "full/run.json", "gate/gate.json"
    copies = {
        figures.record_path(tmp_path, n): stored / s for n, s in zip(figures.NAMES, sources, strict=True)
    }
    for path, source in (copies | {tmp_path / page: ROOT / page for page in figures.PAGES}).items():
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, path)
    return tmp_path


def test_the_tables_have_each_runs_own_ratios(root):
    readme, manual = figures.pages(root).values()
    trained, synthetic = (Run.load(root / "stored" / name) for name in ("full", "peer"))

    def row(run, *ratios):
        found = (run.ratio("fast", rival, f"end-to-end {work}") for rival, work in ratios)
        return ".*".join(re.escape(f"{r.median:.2f}x ({r.low:.2f} to {r.high:.2f})") for r in found)

    both = ("llama.cpp", "decode"), ("llama.cpp", "prefill")
    assert re.search(
        rf"\| trained \| {row(trained, *both)} \|\n.*\| synthetic \| {row(synthetic, *both)}", readme
    )
    assert re.search(row(synthetic, ("llama.cpp", "prefill"), ("ik_llama.cpp", "prefill")), manual)
    assert "| 17.6 | no difference (" in manual  # the peer's decode
    assert "Q8_0 interleaved_avx512" in manual
    assert "| 21% | 71% |" in manual  # attention at depth


def test_a_figure_that_was_edited_is_put_back(root):
    pages = figures.pages(root)
    for path, text in pages.items():
        path.write_text(edited := re.sub(r"\| \d\.\d\dx \(", "| 99.00x (", text, count=1), encoding="utf-8")
        assert edited != text
    assert figures.pages(root) == pages


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda run: run | {"invalid_reasons": ["it was disturbed"]}, "is invalid: it was disturbed"),
        (lambda run: run | {"machine": run["machine"] | {"cpu": "Another CPU"}}, "ran on Another CPU"),
        (lambda run: {}, "run.json"),
        (None, "is missing"),
    ],
)
def test_a_record_that_cannot_be_quoted_is_refused_by_name(root, change, said):
    path = figures.record_path(root, SYNTHETIC.name)
    path.unlink()
    if change:
        path.write_text(json.dumps(change(stored_run("peer"))))
    with pytest.raises(figures.FiguresError, match=f"{said}.*\n.*make figures ONLY='{SYNTHETIC.name}'"):
        figures.pages(root)


def test_a_page_that_lost_a_marker_is_refused(root):
    (root / "README.md").write_text("# bankml\n")
    with pytest.raises(figures.FiguresError, match="must mark headline"):
        figures.pages(root)


def test_a_step_that_fails_keeps_its_record_and_the_next_still_runs(root, monkeypatch):
    commands, before = [], figures.pages(root)
    monkeypatch.setattr(figures.subprocess, "call", lambda command: commands.append(command) or 1)
    with pytest.raises(figures.FiguresError, match=f"ONLY='{TRAINED.name} gate'"):
        figures.measure(root, [TRAINED.name, "gate"], ["ik=./llama-bench -rtr 1"])
    assert ["ik=./llama-bench -rtr 1" in command for command in commands] == [True, False]
    assert figures.pages(root) == before
