"""Reads and writes a store. Each call is one transaction, and no connection stays open between calls."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, fields
from pathlib import Path

from sqlalchemy import Connection, NullPool, Row, Select, create_engine, func, insert, inspect, select
from sqlalchemy.exc import SQLAlchemyError

from bankml.errors import BankmlError
from bankml.store.location import Location, public_name, resolve_location, without_secrets
from bankml.store.schema import METADATA, RUNS, SCHEMA_VERSION, VERSION, Summary

LOCK_TIMEOUT_SECONDS = 60
MIN_ID_DIGITS = 4
_WRITERS_LOCK = int.from_bytes(b"bankml")  # PostgreSQL's advisory locks are named by a number
_SUMMARY = [RUNS.c[field.name] for field in fields(Summary)]


class Store:
    """`location` is a path or a URL: by default BANKML_STORE, or a file in the user's data folder.

    The first write makes the store. Reading makes nothing, so it needs no right to write.
    """

    def __init__(self, location: Location = None) -> None:
        self._url = resolve_location(location)
        self.name = public_name(self._url)
        self._file = Path(self.name) if self._url.drivername == "sqlite" else None
        # Python's sqlite3 would otherwise begin transactions itself, and too late to cover the schema.
        options = {"timeout": LOCK_TIMEOUT_SECONDS, "isolation_level": None} if self._file else {}
        try:
            with self._reporting():
                self._engine = create_engine(self._url, poolclass=NullPool, connect_args=options)
        except ImportError:
            raise BankmlError('a PostgreSQL store needs its driver: pip install "bankml[postgres]"') from None

    def add(self, runs: Sequence[tuple[Summary, str]]) -> list[bool]:
        """Stores each summary with its document: all of them, or none. Says which were new."""
        added = []
        with self._writing() as connection:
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
        return [Summary(*row) for row in self._read(query)]

    def get(self, id: str) -> tuple[Summary, str]:
        """A run's summary and document. The first digits of its id are enough."""
        if not is_id(id):
            raise BankmlError(f"{id!r} is not a run's id, which has {MIN_ID_DIGITS} to 64 hexadecimal digits")
        rows = self._read(select(*_SUMMARY, RUNS.c.document).where(RUNS.c.id.startswith(id.lower())).limit(2))
        if not rows:
            raise BankmlError(f"there is no run {id} in {self.name}")
        if len(rows) > 1:
            raise BankmlError(f"several runs in {self.name} start with {id}; give more digits")
        *summary, document = rows[0]
        return Summary(*summary), document

    def __repr__(self) -> str:
        return f"<Store {self.name}>"

    def _read(self, query: Select) -> Sequence[Row]:
        with self._reporting():
            if self._file and not self._file.exists():
                return []
            with self._engine.connect() as connection:
                return connection.execute(query).all() if self._has_schema(connection) else []

    @contextmanager
    def _writing(self) -> Iterator[Connection]:
        """Writers take turns from before they look at the schema, so that only one of them makes it."""
        with self._reporting():
            if self._file:
                self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._engine.begin() as connection:
                if self._file:
                    connection.exec_driver_sql("BEGIN IMMEDIATE")
                else:
                    # A server may default to a stricter level, which would hide the last writer's work.
                    connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
                    connection.exec_driver_sql(f"SET LOCAL lock_timeout = '{LOCK_TIMEOUT_SECONDS}s'")
                    connection.execute(select(func.pg_advisory_xact_lock(_WRITERS_LOCK)))
                if not self._has_schema(connection):
                    METADATA.create_all(connection, checkfirst=False)
                    connection.execute(insert(VERSION), {"version": SCHEMA_VERSION})
                yield connection

    def _has_schema(self, connection: Connection) -> bool:
        if not inspect(connection).has_table(VERSION.name):
            return False
        version = connection.scalar(select(func.max(VERSION.c.version)))
        if not isinstance(version, int):
            raise BankmlError(f"the store {self.name} is damaged: it does not state its version")
        if version > SCHEMA_VERSION:
            raise BankmlError(
                f"{self.name} is a version {version} store, and this bankml knows up to version "
                f"{SCHEMA_VERSION}; upgrade bankml to use it"
            )
        return True

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (SQLAlchemyError, OSError, UnicodeError) as error:
            cause = without_secrets(str(getattr(error, "orig", None) or error), self._url)
            # Not chained: a traceback would print the driver's message as it was.
            raise BankmlError(f"cannot use the store {self.name}: {' '.join(cause.split())}") from None


def is_id(text: str) -> bool:
    return bool(re.fullmatch(rf"[0-9a-fA-F]{{{MIN_ID_DIGITS},64}}", text))
