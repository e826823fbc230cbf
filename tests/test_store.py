"""The store, on SQLite and on a real PostgreSQL server."""

import hashlib
import shutil
import sqlite3
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import platformdirs
import pytest
from sqlalchemy import NullPool, create_engine

from bankml import BankmlError
from bankml.store import Store, Summary
from bankml.store.location import resolve_location
from support import postgres


@pytest.fixture(scope="module")
def server():
    with postgres.cluster() as url:
        yield url


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def location(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "new folder" / "100% runs?.sqlite")
    return postgres.new_database(request.getfixturevalue("server"))


def run_of(document, **columns):
    summary = Summary(
        hashlib.sha256(document.encode()).hexdigest(), "bankml", "2026-01-01T00:00:00", "a model"
    )
    return replace(summary, **columns), document


def execute(location, statement):
    with create_engine(resolve_location(location), poolclass=NullPool).begin() as connection:
        connection.exec_driver_sql(statement)


def test_a_run_comes_back_whole_and_adding_it_again_changes_nothing(location):
    run = run_of("模型\r\n" * 300_000, model="'); DROP TABLE bankml_runs; --", cpu="é", valid=False, host="h")
    assert Store(location).add([run, run]) == [True, False]
    assert Store(location).add([(replace(run[0], host="another"), run[1])]) == [False]
    assert Store(location).summaries() == [run[0]]
    assert Store(location).get(run[0].id[:6].upper()) == run


def test_runs_are_listed_newest_first_and_a_filter_is_only_text(location):
    store = Store(location)
    store.add([run_of("b", created="2026-02", model="Q4_0"), run_of("a", created="2026-01", model="q4x0")])
    store.add([run_of("c", created="2026-02", model="100%", sweep="night")])

    def models(**filters):
        return [summary.model for summary in store.summaries(**filters)]

    assert models() == ["100%", "Q4_0", "q4x0"]
    assert models(model="q4") == ["Q4_0", "q4x0"]
    assert models(model="q4_") == ["Q4_0"]
    assert models(model="%") == models(sweep="night") == models(limit=1) == ["100%"]


def test_an_id_must_name_one_run(location):
    store = Store(location)
    store.add([run_of("a", id="abcd1"), run_of("b", id="abcd2")])
    for id, message in ("abcd", "give more digits"), ("ffff", "no run ffff"), ("abc%", "not a run's id"):
        with pytest.raises(BankmlError, match=message):
            store.get(id)


def test_a_write_that_fails_leaves_nothing_of_itself(location):
    store, broken = Store(location), run_of("b", model=None)
    for before in ([], [run_of("kept")[0]]):  # the first write makes the schema in the same transaction
        with pytest.raises(BankmlError, match=r"(?i)null"):
            store.add([run_of("a"), broken])
        assert store.summaries() == before
        store.add([run_of("kept")])


WRITER = """
import sys
from bankml.store import Store, Summary
store, name = Store(sys.argv[1]), sys.argv[2]
print(flush=True)
sys.stdin.read()
batches = [[(Summary(f"{who}{n}", "", "", ""), "") for who in (name, "both")] for n in range(15)]
print(sum(sum(store.add(batch)) for batch in batches))
"""


@pytest.mark.slow
def test_two_processes_that_start_on_an_empty_store_lose_nothing(location):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([sys.executable, "-P", "-c", WRITER, location, "a"], **pipes) as first,
        subprocess.Popen([sys.executable, "-P", "-c", WRITER, location, "b"], **pipes) as second,
    ):
        first.stdout.readline(), second.stdout.readline()
        first.stdin.close(), second.stdin.close()
        assert int(first.stdout.read()) + int(second.stdout.read()) == 45
    expected = {f"{who}{n}" for who in ("a", "b", "both") for n in range(15)}
    assert sorted(summary.id for summary in Store(location).summaries()) == sorted(expected)


def test_first_writers_and_readers_can_arrive_together(location):
    start = threading.Barrier(8)

    def visit(number):
        store = Store(location)
        start.wait()
        return store.add([run_of(str(number))]) if number < 6 else store.summaries()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(visit, range(8)))[:6] == [[True]] * 6
    assert len(Store(location).summaries()) == 6


def test_a_newer_schema_is_neither_read_nor_written(location):
    store = Store(location)
    store.add([run_of("a")])
    execute(location, "UPDATE bankml_schema SET version = 2")
    for use in (store.summaries, lambda: store.get("abcd"), lambda: store.add([run_of("b")])):
        with pytest.raises(BankmlError, match=r"version 2 store.*upgrade bankml"):
            use()
    execute(location, "UPDATE bankml_schema SET version = 1")
    assert len(store.summaries()) == 1


def test_reading_makes_no_file_and_another_kind_of_file_is_left_alone(tmp_path):
    assert Store(tmp_path / "absent" / "runs.sqlite").summaries() == []
    assert not list(tmp_path.iterdir())
    (notes := tmp_path / "notes.txt").write_text("not a database\n" * 20)
    for location, cause in (notes, "not a database"), (tmp_path, "it is a folder"), (notes / "x", "exists"):
        with pytest.raises(BankmlError, match=cause):
            Store(location).add([run_of("a")])
    assert notes.read_text() == "not a database\n" * 20


def test_the_argument_beats_the_variable_which_beats_the_data_folder(monkeypatch, tmp_path):
    default = str(platformdirs.user_data_path("bankml") / "runs.sqlite")
    assert Store().name != default  # conftest.py keeps every test away from the user's own
    monkeypatch.setenv("BANKML_STORE", "~/team.sqlite")
    assert Store().name == str(Path.home() / "team.sqlite")
    assert Store(f"sqlite:///{tmp_path}/a").name == Store(tmp_path / "a").name == str(tmp_path / "a")
    monkeypatch.delenv("BANKML_STORE")
    assert Store().name == default


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("postgresql://bankml:hunter2@/postgres?host={server}", "password authentication failed"),
        ("postgres://bankml@/postgres?host={server}&password=hunter2", "password authentication failed"),
        ("postgresql://bankml:hunter2@/postgres?host={server}/absent", "No such file"),
        ("postgresql://bankml:hunter2@/postgres?host={server}&sslmode=hunter2", "sslmode"),
        ("postgresql://bankml:a@hunter2@/postgres?host={server}", "%40"),
        ("postgresql://bankml:hunter2/postgres?host={server}", "a path, or a URL"),
        ("postgresql:/bankml:hunter2@/postgres?host={server}", "a path, or a URL"),
        ("host={server} password=hunter2", "a path, or a URL"),
        ("mysql://bankml:hunter2@/runs", "a path, or a URL"),
    ],
)
def test_no_error_shows_a_password(server, template, cause, monkeypatch):
    monkeypatch.setenv("PGPORT", "5432")
    with pytest.raises(BankmlError, match=cause) as caught:
        Store(template.format(server=resolve_location(server).query["host"])).add([run_of("a")])
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_store_is_named_without_its_password_and_a_missing_driver_is_explained(monkeypatch, tmp_path):
    url = f"postgresql://me:hunter2@/runs?host={tmp_path}&sslpassword=hunter2"
    assert repr(Store(url)) == "<Store postgresql://me@/runs>"
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(BankmlError, match=r"bankml\[postgres\]"):
        Store(url)


def test_the_sample_store_has_the_schema_that_is_made_today_and_takes_new_runs(tmp_path):
    sample = shutil.copy(Path(__file__).parent / "samples" / "store-v1.sqlite", tmp_path)
    for path in (sample, tmp_path / "new.sqlite"):
        assert Store(path).add([run_of("a")]) == [True]

    def schema(path):
        with closing(sqlite3.connect(path)) as connection:
            columns = connection.execute("PRAGMA table_info(bankml_runs)").fetchall()
            return columns, connection.execute("SELECT * FROM bankml_schema").fetchall()

    assert schema(sample) == schema(tmp_path / "new.sqlite")
    assert len(Store(sample).summaries()) == 3
