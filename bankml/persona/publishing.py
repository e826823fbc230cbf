"""Publishing a persona to a store, and restoring it. A name holds the newest generation sent to it."""

import os
from collections.abc import Mapping
from pathlib import Path

from sqlalchemy import Column, LargeBinary, MetaData, Table, Text, delete, func, insert, select

from bankml.errors import BankmlError
from bankml.persona import folder as disk
from bankml.persona.audit import Audit, card_in
from bankml.persona.persona import Persona, opened
from bankml.persona.records import GENERATIONS, PUBLIC
from bankml.store.connection import Database, version_table
from bankml.store.location import Location

SCHEMA_VERSION, MAX_NAME_LENGTH = 1, 200
_METADATA = MetaData()
_VERSION = version_table("bankml_persona_schema", _METADATA)
FILES = Table(
    "bankml_persona_files",
    _METADATA,
    Column("persona", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("content", LargeBinary, nullable=False),
)


def publish(
    persona: Persona | str | os.PathLike[str],
    store: Location = None,
    *,
    private: bool = False,
    name: str | None = None,
) -> str:
    """Returns the root. History, notes and any other files go only if `private`; their digests always do."""
    files, audit = opened(persona)._contents()
    name = _checked(card_in(files).name if name is None else name)
    if private and audit.withheld:
        raise BankmlError(f"this copy lacks {', '.join(audit.withheld)}, so it cannot publish them")
    # An empty file says no more than its digest.
    sent = {file: content for file, content in files.items() if private or file in PUBLIC or not content}
    if sent.keys() != files.keys() or audit.withheld:
        sent[disk.WITHHELD] = b""  # without it, a file that is missing was lost
    database, own = open_database(store), FILES.c.persona == name
    with database.writing() as connection:
        stored = connection.scalar(select(FILES.c.content).where(own, FILES.c.name == GENERATIONS))
        if not files[GENERATIONS].startswith(stored or b""):
            raise BankmlError(
                f"{name!r} in {database.name} is another persona, or has generations that this copy lacks. "
                "Restore that one, or publish under another name"
            )
        connection.execute(delete(FILES).where(own))
        connection.execute(
            insert(FILES), [{"persona": name, "name": f, "content": c} for f, c in sent.items()]
        )
    return audit.roots[-1]


def restore(
    name: str,
    folder: str | os.PathLike[str],
    store: Location = None,
    *,
    root: str | None = None,
    history_root: str | None = None,
) -> Persona:
    """Into a new folder, and only after everything has been verified, against the roots too if given."""
    files, audit = published(name, store, root, history_root)
    disk.write_new(Path(folder).expanduser().resolve(), files, bool(audit.withheld))
    return Persona(folder)


def published(
    name: str, store: Location, root: str | None = None, history_root: str | None = None
) -> tuple[Mapping[str, bytes], Audit]:
    database, own = open_database(store), FILES.c.persona == _checked(name)
    for count, nbytes in database.read(
        select(func.count(), func.sum(func.length(FILES.c.content))).where(own)
    ):
        disk.check_size(count, nbytes or 0)
    # One statement, so that a publish meanwhile cannot give half of each.
    files = {row.name: row.content for row in database.read(select(FILES).where(own))}
    if not files:
        known = database.read(select(FILES.c.persona).distinct().order_by(FILES.c.persona).limit(20))
        others = f"; it has {', '.join(repr(other) for (other,) in known)}" if known else ""
        raise BankmlError(f"there is no persona {name!r} in {database.name}{others}")
    may_withhold = files.pop(disk.WITHHELD, None) is not None
    for file, content in files.items():
        disk.check_name(str(file))
        if not isinstance(file, str) or not isinstance(content, bytes):  # SQLite stores anything anywhere
            raise BankmlError(f"{name!r} in {database.name} fails verification: {file} was altered")
    audit = Audit(files, may_withhold)
    if not (result := audit.verification(root, history_root)):
        raise BankmlError(f"{name!r} in {database.name} fails verification: {'; '.join(result.problems)}")
    return files, audit


def open_database(store: Location) -> Database:
    return Database(store, _VERSION, SCHEMA_VERSION)


def _checked(name: str) -> str:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= MAX_NAME_LENGTH):
        raise BankmlError(
            f"a published name has 1 to {MAX_NAME_LENGTH} printable characters; give another name"
        )
    return name
