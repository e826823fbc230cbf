"""A resumed sweep keeps a run only while everything that decided its result is as it was."""

import importlib.metadata
import os
import shutil
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest

from bankml.bench import machine
from bankml.history import sweep
from bankml.history.cell import Outcome
from bankml.history.documents import record_document
from bankml.history.setups import setup_here
from bankml.history.worklist import Worklist, grid
from bankml.hub.imported import ImportedModel, models_folder, write_record
from bankml.matmul.tuned import Winner, save_winners
from support.history import command, noisy_run

TINY = "synthetic:tiny-llama:Q8_0"


@pytest.fixture
def measures(capsys, monkeypatch, tmp_path):
    """Whether a sweep of one cell has to measure it."""
    for name in ("STORE", "MODELS", "TUNING"):
        monkeypatch.setenv(f"BANKML_{name}", str(tmp_path / name))
    monkeypatch.chdir(tmp_path)
    keys = []

    def run(key):
        keys.append(key)
        return Outcome("measured", record_document(noisy_run(len(keys)).record).text)

    monkeypatch.setattr(sweep, "run_cell", run)
    return lambda model=TINY: " starts " in command(capsys, "sweep", model, "--threads", 1)


@pytest.mark.parametrize("source", ["mine", "mine:Q4_0"])
def test_another_model_imported_under_the_same_name_makes_new_cells(measures, source):
    def imported(content):
        (folder := models_folder() / "mine").mkdir(parents=True, exist_ok=True)
        (folder / "m.gguf").write_text(content)
        write_record(folder, ImportedModel(1, "mine", "m.gguf", content * 64, 1, "here", None, None, "today"))
        return grid([source], ["fast"], [1], None, True)[0].key

    first = imported("a")
    assert (measures(source), measures(source)) == (True, False)
    assert imported("b") != first
    assert (measures(source), measures(source)) == (True, False)
    assert imported("a") == first
    assert not measures(source)


def test_a_file_counts_by_its_content_and_not_its_size_and_time(measures):
    (model := Path("m.gguf")).write_text("one")
    assert measures(model)
    os.utime(model, (1, 1))
    assert not measures(model)
    Path("other").write_text("two")
    os.utime("other", (1, 1))
    Path("other").replace(model)
    assert measures(model)


def test_a_later_shard_counts(measures):
    def write(name, value):
        writer = gguf.GGUFWriter(Path(name), "llama", split_max_tensors=1)
        writer.add_tensor("a", np.zeros(32, np.float32))
        writer.add_tensor("b", np.full(32, value, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    write("m.gguf", 1), write("n.gguf", 2)
    assert measures("m-00001-of-00002.gguf")
    Path("n-00002-of-00002.gguf").replace("m-00002-of-00002.gguf")
    assert measures("m-00001-of-00002.gguf")


def test_a_repositorys_new_revision_counts(measures, monkeypatch):
    monkeypatch.setattr(
        "bankml.history.model_state.resolve_source", lambda *_, **__: Path("cached").absolute()
    )
    Path("cached").write_text("first")
    assert (measures("owner/name"), measures("owner/name")) == (True, False)
    Path("cached").write_text("second")
    assert measures("owner/name")


def newer_numba(patch):
    real = importlib.metadata.version
    patch.setattr(importlib.metadata, "version", lambda name: "9.9" if name == "numba" else real(name))


def another_cpu(patch):
    other = replace(machine.describe_machine(), cpu="Another")
    patch.setattr(machine, "describe_machine", lambda: other)
    patch.setenv("BANKML_HOST", "a fresh container")


def rebuilt_ggml(patch):
    real = machine.describe_software
    patch.setattr(machine, "describe_software", lambda b: replace(real(b), libraries={"libggml": "f" * 64}))


def edited_engine(patch):
    copy = shutil.copytree(Path(machine.__file__).parents[1], "copy", ignore=shutil.ignore_patterns("*.pyc"))
    with Path(copy, "engine", "engine.py").open("a") as file:
        file.write("pass\n")
    patch.setattr(machine, "__file__", f"{copy}/bench/machine.py")


@pytest.mark.parametrize(
    "change",
    [
        newer_numba,
        another_cpu,
        rebuilt_ggml,
        edited_engine,
        pytest.param(lambda patch: save_winners({"Q8_0": Winner("reference", 1, 1)}), id="tuning"),
        pytest.param(lambda patch: patch.setenv("BANKML_GPU", "another"), id="environment"),
    ],
)
def test_a_change_to_the_host_makes_the_cell_new(measures, monkeypatch, change):
    assert (measures(), measures()) == (True, False)
    change(monkeypatch)
    assert (measures(), measures()) == (True, False)


def test_a_stale_run_is_not_shown_when_its_cell_then_fails(measures, monkeypatch, capsys):
    assert measures()
    newer_numba(monkeypatch)
    monkeypatch.setattr(sweep, "run_cell", lambda key: Outcome("failed", "it crashed"))
    assert "Tokens/s" not in command(capsys, "sweep", TINY, "--threads", 1, status=1)


def test_on_a_cluster_only_the_cells_of_a_changed_host_wait_again():
    cells, now = grid([TINY], ["fast"], [1, 2, 3], None, True), setup_here([TINY])[TINY]
    done = [(each.key, host, now) for each, host in zip(cells, ("same", "changed", "absent"), strict=True)]
    work = Worklist(cells, done, every_host=False)
    work.setups.add("same", [now])
    assert work.waiting("same") == []
    work.setups.add("changed", ["another setup"])
    assert work.waiting("same") == [cells[1]]
