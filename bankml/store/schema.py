"""The tables, which are the same in every database. Their names leave room for other tables beside them."""

from dataclasses import dataclass

from sqlalchemy import Boolean, Column, Integer, MetaData, Table, Text

from bankml.store.connection import version_table

SCHEMA_VERSION = 1


@dataclass(frozen=True)
class Summary:
    """Every column of a run but its document. None means not known."""

    id: str  # a sha256 of the document, in hex
    kind: str  # the program that wrote the document
    created: str  # ISO 8601 in UTC, so that it sorts as text
    model: str
    cpu: str | None = None
    valid: bool | None = None
    host: str | None = None
    sweep: str | None = None
    cell: str | None = None  # which of its sweep's measurements this is


METADATA = MetaData()
VERSION = version_table("bankml_schema", METADATA)
RUNS = Table(
    "bankml_runs",
    METADATA,
    Column("number", Integer, primary_key=True),  # orders runs that were made in the same second
    Column("id", Text, nullable=False, unique=True),
    Column("kind", Text, nullable=False),
    Column("created", Text, nullable=False, index=True),
    Column("model", Text, nullable=False),
    Column("cpu", Text),
    Column("valid", Boolean),
    Column("host", Text),
    Column("sweep", Text, index=True),
    Column("cell", Text),
    Column("document", Text, nullable=False),
)
