"""Reads and writes the stored runs."""

import re
from collections.abc import Sequence
from dataclasses import asdict, fields

from sqlalchemy import insert, select

from bankml.errors import BankmlError
from bankml.store.connection import Database
from bankml.store.location import Location
from bankml.store.schema import RUNS, SCHEMA_VERSION, VERSION, Summary

MIN_ID_DIGITS = 4
_SUMMARY = [RUNS.c[field.name] for field in fields(Summary)]


class Store:
    """`location` is a path or a URL: by default BANKML_STORE, or a file in the user's data folder.

    The first write makes the store. Reading makes nothing, so it needs no right to write.
    """

    def __init__(self, location: Location = None) -> None:
        self._database = Database(location, VERSION, SCHEMA_VERSION)
        self.name = self._database.name

    def add(self, runs: Sequence[tuple[Summary, str]]) -> list[bool]:
        """Stores each summary with its document: all of them, or none. Says which were new."""
        added = []
        with self._database.writing() as connection:
            for summary, document in runs:
                known = connection.scalar(select(RUNS.c.id).where(RUNS.c.id == summary.id))
                if not known:
                    connection.execute(insert(RUNS), {**asdict(summary), "document": document})
                added.append(not known)
        return added

    def summaries(
        self, model: str | None = None, sweep: str | None = None, limit: int | None = None
    ) -> list[Summary]:
        """Newest first. `model` is any part of the model's name, in either case."""
        query = select(*_SUMMARY).order_by(RUNS.c.created.desc(), RUNS.c.number.desc()).limit(limit)
        if model is not None:
            query = query.where(RUNS.c.model.icontains(model, autoescape=True))
        if sweep is not None:
            query = query.where(RUNS.c.sweep == sweep)
        return [Summary(*row) for row in self._database.read(query)]

    def get(self, id: str) -> tuple[Summary, str]:
        """A run's summary and document. The first digits of its id are enough."""
        if not is_id(id):
            raise BankmlError(f"{id!r} is not a run's id, which has {MIN_ID_DIGITS} to 64 hexadecimal digits")
        rows = self._database.read(
            select(*_SUMMARY, RUNS.c.document).where(RUNS.c.id.startswith(id.lower())).limit(2)
        )
        if not rows:
            raise BankmlError(f"there is no run {id} in {self.name}")
        if len(rows) > 1:
            raise BankmlError(f"several runs in {self.name} start with {id}; give more digits")
        *summary, document = rows[0]
        return Summary(*summary), document

    def __repr__(self) -> str:
        return f"<Store {self.name}>"


def is_id(text: str) -> bool:
    return bool(re.fullmatch(rf"[0-9a-fA-F]{{{MIN_ID_DIGITS},64}}", text))
