"""`bankml sweep`, with real measurements of a tiny model, here and on a real Dask cluster on loopback."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import pandas as pd
import psutil
import pytest

import bankml
from bankml import BankmlError
from bankml.history import cluster, sweep
from bankml.history.cell import Outcome, run_cell
from bankml.history.documents import record_document
from bankml.history.hosts import host_lock, host_name
from bankml.history.worklist import Worklist, grid
from support.history import command, noisy_run

TINY = "synthetic:tiny-llama:Q8_0"
QUICK = "--quick", "--threads", "1"
PATIENCE_SECONDS = 900  # only so that a broken test ends; empty caches on a loaded machine take minutes


@pytest.fixture(autouse=True)
def own_store_and_lock(tmp_path, monkeypatch):
    monkeypatch.setenv("BANKML_STORE", str(tmp_path / "runs.sqlite"))
    monkeypatch.setenv("BANKML_LOCK", str(tmp_path / "lock"))
    monkeypatch.chdir(tmp_path)


def until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def cells_of(process):
    """The living processes that this one started to measure cells."""
    found = []
    for child in psutil.Process(process.pid).children():
        with suppress(psutil.Error):
            found += [child] * ("bankml.history.cell" in child.cmdline())
    return found


def ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.slow
def test_a_sweep_goes_on_past_a_failed_cell_and_resumes_without_measuring_twice(capsys):
    words = "--kernels", "fast", "reference", *QUICK, "--depths", 24, "--out", "table.csv"
    printed = command(capsys, "sweep", "absent.gguf", TINY, *words, status=1)
    assert re.search(r"failed absent.gguf.*no such file", printed)
    table = pd.read_csv("table.csv").set_index("contender")
    assert list(table.index) == ["fast", "reference", "llama.cpp"]
    assert table[["host", "threads", "depth"]].drop_duplicates().to_numpy().tolist() == [[host_name(), 1, 24]]
    assert "Q8_0 reference" in table.loc["reference", "kernels"]
    assert table["over_first"].notna().tolist() == [False, True, False]
    assert table["over_depth_0"].notna().all()
    report = bankml.History().load(str(pd.read_csv("table.csv", dtype=str)["run"][0])).depth
    deep = report[report["depth"] == 24].set_index("contender")
    assert table["over_llama_cpp"].tolist() == pytest.approx(deep["speedup"].tolist(), nan_ok=True)

    before = Path("table.csv").read_bytes()
    assert " starts " not in command(capsys, "sweep", TINY, *words)
    assert Path("table.csv").read_bytes() == before


@pytest.fixture
def measured(monkeypatch):
    """Stands in for measuring, to test what is and is not measured. The second run is invalid."""
    keys = []

    def run(key):
        keys.append(json.loads(key))
        if keys[-1]["threads"] == 7:
            raise KeyboardInterrupt
        record = noisy_run(len(keys), invalid_reasons=("disturbed",) * (len(keys) == 2)).record
        return Outcome("measured", record_document(record).text)

    monkeypatch.setattr(sweep, "run_cell", run)
    return keys


def test_only_what_is_new_or_changed_is_measured(capsys, measured, monkeypatch, tmp_path):
    def newly(*words, status=0):
        before = len(measured)
        command(capsys, "sweep", "model.gguf", "--threads", *words, status=status)
        return [cell["threads"] for cell in measured[before:]]

    (model := tmp_path / "model.gguf").write_text("first")
    assert newly(1, 1, 2, 7, 3, status=130) == [1, 2, 7]
    assert measured[0]["model"] == str(model)
    assert newly(1, 2, 3) == [3]
    assert newly(1, 2, 3, "--redo-invalid") == [2]
    assert newly(1, 2, 3, "--redo-invalid") == []
    assert newly(1, "--name", "another") == newly(1, "--kernels", "exact") == [1]
    model.write_text("the second")
    assert newly(1) == [1]
    monkeypatch.setattr("bankml.history.worklist.code_version", lambda: "edited kernels")
    assert newly(1) == [1]
    monkeypatch.setenv("BANKML_HOST", "elsewhere")
    assert (newly(1), newly(1, "--every-host")) == ([], [1])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--threads", 0], "threads must be"),
        (["--depths", -1], "a depth is"),
        (["--threads", 1, 2, "--depths", *range(5001)], "10,002 cells"),
        (["--wait", "nan"], "--wait"),
        (["--store", "."], "it is a folder"),
        (["--scheduler", "nonsense://"], "cannot reach"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_measured(capsys, measured, words, cause):
    assert cause in command(capsys, "sweep", TINY, *words, status=1)
    assert not measured


def test_a_missing_dask_is_explained(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "bankml[cluster]" in command(capsys, "sweep", TINY, "--scheduler", "unused", status=1)


def test_a_cell_that_keeps_losing_workers_is_given_up():
    work = Worklist(grid([TINY], ["fast"], [1], None, True), [], every_host=False)
    assert [work.retry(work.take(host), host) for host in "abc"] == [True, True, False]
    assert work.take("d") is None


@pytest.mark.slow
def test_a_cell_waits_for_the_hosts_lock_ends_with_its_parent_and_refuses_other_kernels():
    (cell,) = grid([TINY], ["fast"], [1], None, True)
    key = replace(cell, code="other kernels").key
    script = "import sys; from bankml.history.cell import run_cell; print(run_cell(sys.argv[1]))"
    words = [sys.executable, "-P", "-c", script, key]
    with host_lock():
        waiting, doomed = (subprocess.Popen(words, stdout=subprocess.PIPE, text=True) for _ in range(2))
        (orphan,) = until(lambda: cells_of(doomed))
        doomed.kill(), doomed.communicate()
        until(lambda: ended(orphan))  # while we hold the lock, so it cannot have ended by finishing
        with pytest.MonkeyPatch.context() as patch:  # twice over, the same work under another lock ends first
            patch.setenv("BANKML_LOCK", "another lock")
            assert run_cell(key).status == run_cell(key).status == "refused"
        assert waiting.poll() is None
    assert "the sweep is of other kernels" in waiting.communicate()[0]


@pytest.fixture
def dask(tmp_path):
    """The scheduler's address, and a function that starts a worker on a named host."""
    with ExitStack() as stack:

        def start(*words, **variables):
            options = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
            command = [sys.executable, "-m", "dask", *words, *options, "--scheduler-file", "scheduler.json"]
            process = stack.enter_context(subprocess.Popen(command, env=os.environ | variables))
            stack.callback(process.kill)
            return process

        def worker(host, lock=None):
            variables = {"BANKML_HOST": host, "BANKML_LOCK": str(tmp_path / (lock or host))}
            return start("worker", "--no-nanny", "--local-directory", str(tmp_path), **variables)

        def address():
            with suppress(OSError, ValueError):
                return json.loads(Path("scheduler.json").read_bytes())["address"]

        start("scheduler", "--port", "0")
        yield until(address), worker


@pytest.mark.slow
def test_on_a_cluster_a_host_measures_one_cell_at_a_time_and_a_killed_worker_costs_only_its_own(dask):
    from distributed import Client

    address, worker = dask
    work = Worklist(grid([TINY], ["fast"], [1], None, True), [], every_host=False)
    with pytest.raises(BankmlError, match="no usable worker came"):
        list(cluster.run_on_cluster(address, work, 0, print))

    # The twins have locks of their own, as containers would, so only the sweep keeps them apart.
    twins, lone = [worker("big", "first lock"), worker("big", "second lock")], worker("small")
    with Client(address, set_as_default=False, timeout=PATIENCE_SECONDS) as client:
        client.wait_for_workers(3, PATIENCE_SECONDS)
    words = ["sweep", TINY, *QUICK, "--depths", "0", "8", "16", "--scheduler", address, "--out", "table.csv"]
    main = "import sys; from bankml.cli import main; sys.exit(main())"
    with subprocess.Popen(
        [sys.executable, "-P", "-c", main, *words], stderr=subprocess.PIPE, text=True
    ) as driver:
        try:
            until(lambda: (cells_of(lone) and any(map(cells_of, twins))) or driver.poll() is not None)
            (victim,) = [twin for twin in twins if cells_of(twin)]
            victim.kill()
            log = driver.communicate(timeout=PATIENCE_SECONDS)[1]
        finally:
            driver.kill()
    assert driver.returncode == 0, log

    events = re.findall(r"^(big|small) (starts|measured|lost|failed) .*?depth (\d+)", log, re.MULTILINE)
    for host in ("big", "small"):
        starts = [what == "starts" for name, what, _ in events if name == host]
        assert starts == [True, False] * (len(starts) // 2), log
    (lost,) = [depth for _, what, depth in events if what == "lost"]
    assert sorted(depth for _, what, depth in events if what == "starts") == sorted(["0", "8", "16", lost])
    table = pd.read_csv("table.csv").query("contender == 'fast'")
    assert table["over_llama_cpp"].notna().all()
    reported = {(host, int(depth)) for host, what, depth in events if what == "measured"}
    assert set(zip(table["host"], table["depth"], strict=True)) == reported
    assert len(bankml.History().runs(sweep="sweep")) == len(reported) == 3
