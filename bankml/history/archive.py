"""`bankml.History`: the store, as runs and DataFrames."""

import os
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from bankml.bench.ab.records import AbRecord
from bankml.bench.records import RunRecord
from bankml.errors import BankmlError
from bankml.history.documents import (
    SHORT_ID_DIGITS,
    AnyDocument,
    read_documents,
    record_document,
    stored_document,
)
from bankml.history.hosts import host_name
from bankml.history.llama_bench import LlamaBench
from bankml.report.document import printable
from bankml.store import Store, Summary
from bankml.store.database import is_id
from bankml.store.location import Location

if TYPE_CHECKING:
    from bankml.report.ab.result import AbRun
    from bankml.report.run import Run


class History:
    """`store` is a path or a PostgreSQL URL: by default BANKML_STORE, or a file in the user's data folder."""

    def __init__(self, store: Location = None) -> None:
        self._store = Store(store)

    def add(self, run: "Run | AbRun | str | os.PathLike[str]") -> list[str]:
        """Stores a Run or an AbRun, or the runs in their JSON or in llama-bench's JSON. Returns their ids."""
        documents = given_documents(run)
        self._store.add([(document.summary, document.text) for document in documents])
        return [document.short_id for document in documents]

    def runs(self, model: str | None = None, sweep: str | None = None) -> pd.DataFrame:
        """Newest first. `model` is any part of the model's name."""
        return listing(self._store.summaries(model, sweep))

    def load(self, id: str) -> "Run | AbRun":
        if (result := result_of(stored_document(*self._store.get(id)))) is None:
            raise BankmlError(f"run {id} is llama-bench's, and has no report; it can be shown and compared")
        return result

    def __repr__(self) -> str:
        return f"<History in {self._store.name}>"


def result_of(document: AnyDocument) -> "Run | AbRun | None":
    """llama-bench's has none."""
    if isinstance(record := document.content, LlamaBench):
        return None
    from bankml.report.ab.result import AbRun
    from bankml.report.run import Run

    return AbRun(record) if isinstance(record, AbRecord) else Run(record)


def listing(summaries: list[Summary]) -> pd.DataFrame:
    rows = [asdict(summary) | {"id": summary.id[:SHORT_ID_DIGITS]} for summary in summaries]
    return pd.DataFrame(rows, columns=[field.name for field in fields(Summary) if field.name != "cell"])


def save_measured(
    store: Store,
    record: RunRecord | AbRecord,
    host: str | None = None,
    sweep: str | None = None,
    cell: str | None = None,
) -> AnyDocument:
    """A run.json names no host, so the store is told where it was measured: by default, here."""
    document = record_document(record)
    summary = replace(document.summary, host=printable(host or host_name()), sweep=sweep, cell=cell)
    store.add([(summary, document.text)])
    return replace(document, summary=summary)


def given_documents(run: "Run | AbRun | str | os.PathLike[str]") -> list[AnyDocument]:
    if isinstance(run, str | os.PathLike):
        return read_documents(Path(os.path.expanduser(run)))  # noqa: PTH111 (pathlib's can raise)
    if not isinstance(record := getattr(run, "record", None), RunRecord | AbRecord):
        raise BankmlError(f"expected a Run, a path or a run's id, not {type(run).__name__}")
    return [record_document(record)]


def find_documents(run: "Run | AbRun | str | os.PathLike[str]", store: Location) -> list[AnyDocument]:
    """As `given_documents`, and by id too. A path that exists wins, and needs no store."""
    if isinstance(run, str) and is_id(run) and not Path(run).exists():
        return [stored_document(*Store(store).get(run))]
    return given_documents(run)
