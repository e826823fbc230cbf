"""A store's database. Each call is one transaction, and no connection stays open between calls."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import (
    Column,
    Connection,
    Integer,
    MetaData,
    NullPool,
    Row,
    Select,
    Table,
    create_engine,
    func,
    insert,
    inspect,
    select,
)
from sqlalchemy.exc import SQLAlchemyError

from bankml import outputs
from bankml.errors import BankmlError
from bankml.outputs import Inputs, Kind, Output
from bankml.store.location import Location, public_name, resolve_location, without_secrets

LOCK_TIMEOUT_SECONDS = 60
_WRITERS_LOCK = int.from_bytes(b"bankml")  # PostgreSQL's advisory locks are named by a number
_VERSION_TABLES = {"bankml_schema", "bankml_persona_schema"}  # runs and personas may share a file


def version_table(name: str, metadata: MetaData) -> Table:
    return Table(name, metadata, Column("version", Integer, primary_key=True, autoincrement=False))


class Database:
    """For the tables that share their metadata with `versions`. The first write makes them, at `version`."""

    def __init__(self, location: Location, versions: Table, version: int) -> None:
        self._versions, self._version = versions, version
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

    def read(self, query: Select) -> Sequence[Row]:
        with self._reporting():
            if self._file and not self._file.exists():
                return []
            with self._engine.connect() as connection:
                return connection.execute(query).all() if self._has_schema(connection) else []

    @contextmanager
    def writing(self, inputs: Inputs = ()) -> Iterator[Connection]:
        """Writers take turns from before they look at the schema, so that only one of them makes it."""
        with self._reporting():
            if self._file:
                self._file.parent.mkdir(parents=True, exist_ok=True)
                outputs.check([Output(self._file, Kind("store", self._is_store, in_place=True))], inputs)
            with self._engine.begin() as connection:
                if self._file:
                    connection.exec_driver_sql("PRAGMA secure_delete = ON")  # or deleted rows stay readable
                    connection.exec_driver_sql("BEGIN IMMEDIATE")
                else:
                    # A server may default to a stricter level, which would hide the last writer's work.
                    connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
                    connection.exec_driver_sql(f"SET LOCAL lock_timeout = '{LOCK_TIMEOUT_SECONDS}s'")
                    connection.execute(select(func.pg_advisory_xact_lock(_WRITERS_LOCK)))
                if not self._has_schema(connection):
                    self._versions.metadata.create_all(connection, checkfirst=False)
                    connection.execute(insert(self._versions), {"version": self._version})
                yield connection

    def _is_store(self, file: Path) -> bool:
        """Only SQLite may open the file: closing it here would drop the locks of other threads."""
        with self._engine.connect() as connection:
            tables = inspect(connection).get_table_names()
        # SQLite takes a file of one byte for an empty database.
        return not _VERSION_TABLES.isdisjoint(tables) if tables else file.stat().st_size > 1

    def _has_schema(self, connection: Connection) -> bool:
        if not inspect(connection).has_table(self._versions.name):
            return False
        version = connection.scalar(select(func.max(self._versions.c.version)))
        if not isinstance(version, int):
            raise BankmlError(f"the store {self.name} is damaged: it does not state its version")
        if version > self._version:
            raise BankmlError(
                f"{self.name} is a version {version} store, and this bankml knows up to version "
                f"{self._version}; upgrade bankml to use it"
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
