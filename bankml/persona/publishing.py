"""Publishing a persona to a store, and restoring it.

A name holds the newest generation sent to it. If that came without its history, it also keeps the last
one that came with it: the backup.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from sqlalchemy import Column, Connection, LargeBinary, MetaData, Table, Text, delete, func, insert, select

from bankml.errors import BankmlError, log
from bankml.persona import folder as disk
from bankml.persona.audit import Audit, card_in
from bankml.persona.disclosure import public_manifests, stands_in_for
from bankml.persona.persona import Persona, files_of, opened
from bankml.persona.records import GENERATIONS, PUBLIC, SALTS, keccak256, line_of, lines_of, manifest_in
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
_LATER = ".later/"  # starts the names of a publish that lies beside a backup; no persona's file is hidden
_IS_LATER = FILES.c.name.startswith(_LATER)


def publish(
    persona: Persona | str | os.PathLike[str],
    store: Location = None,
    *,
    with_history: bool = False,
    drop_history: bool = False,
    name: str | None = None,
) -> str:
    """Returns the root. History, notes and any other files go only `with_history`.

    Those that went earlier stay in the store, unless `drop_history`.
    """
    if with_history and drop_history:
        raise BankmlError("a publish can send the history or drop it, but not both")
    files, audit = opened(persona)._contents()
    name = _checked(card_in(files).name if name is None else name)
    if with_history and audit.withheld:
        raise BankmlError(f"this copy lacks {', '.join(audit.withheld)}, so it cannot publish them")
    sent = files if with_history else _public(files, audit)
    if sent != files or audit.may_withhold:
        sent = sent | {disk.WITHHELD: b""}  # without it, a file that is missing was lost
    database, own = open_database(store), FILES.c.persona == name
    with database.writing(files_of(persona)) as connection:
        heads = _heads(connection, name)
        if not all(_is_ancestor(head, audit) for head in heads.values()):
            raise BankmlError(
                f"{name!r} in {database.name} is another persona, or has generations that this copy lacks. "
                "Restore that one, or publish under another name"
            )
        if beside := not (with_history or drop_history) and _has_backup(connection, name):
            log.warning("%r keeps its backup, with the history; --drop-history deletes that", name)
            if keccak256(heads.get(GENERATIONS, b"")) == audit.roots[-1]:
                return audit.roots[-1]
        connection.execute(delete(FILES).where(own, *[_IS_LATER] * beside))
        rows = [{"persona": name, "name": _LATER * beside + f, "content": c} for f, c in sent.items()]
        connection.execute(insert(FILES), rows)
    if (root := keccak256(lines_of(sent[GENERATIONS])[-1])) != audit.roots[-1]:
        log.warning(
            "this folder's digests are not salted, so what was published has another root. "
            "For one root in both, run `bankml persona commit`, and publish again"
        )
    return root


def restore(
    name: str,
    folder: str | os.PathLike[str],
    store: Location = None,
    *,
    root: str | None = None,
    history_root: str | None = None,
) -> Persona:
    """Into a new folder, and only after everything has been verified, against the roots too if given.

    Of a backup and a later publish without history, it takes the backup, unless a root is only the other's.
    """
    held = published(name, store)
    results = [audit.verification(root, history_root) for _, audit in held]
    if not any(results):
        raise _failure(name, store, results[0].problems)
    files, audit = next(each for each, result in zip(held, results, strict=True) if result)
    disk.write_new(Path(folder).expanduser().resolve(), files, audit.may_withhold)
    if (newest := held[-1][1]) is not audit:
        log.warning(
            "this is the backup, of generation %d. Generation %d was published without history, at root %s",
            audit.manifests[-1].generation,
            newest.manifests[-1].generation,
            newest.roots[-1],
        )
    return Persona(folder)


def published(name: str, store: Location) -> list[tuple[Mapping[str, bytes], Audit]]:
    """What the name holds, verified: one publish, or a backup and then a later one."""
    database, own = open_database(store), FILES.c.persona == _checked(name)
    sizes = select(func.count(), func.sum(func.length(FILES.c.content)))
    for part in ~_IS_LATER, _IS_LATER:
        for count, nbytes in database.read(sizes.where(own, part)):
            disk.check_size(count, nbytes or 0)
    # One statement, so that a publish meanwhile cannot give half of each.
    rows = database.read(select(FILES).where(own))
    if not rows:
        known = database.read(select(FILES.c.persona).distinct().order_by(FILES.c.persona).limit(20))
        others = f"; it has {', '.join(repr(other) for (other,) in known)}" if known else ""
        raise BankmlError(f"there is no persona {name!r} in {database.name}{others}")
    parts: tuple[dict[str, bytes], ...] = {}, {}
    for _, file, content in rows:
        if not isinstance(file, str) or not isinstance(content, bytes):  # SQLite stores anything anywhere
            raise _failure(name, store, [f"{file!r} was altered"])
        parts[file.startswith(_LATER)][file.removeprefix(_LATER)] = content
    held: list[tuple[Mapping[str, bytes], Audit]] = []
    for files in filter(None, parts):
        may_withhold = files.pop(disk.WITHHELD, None) is not None
        for file in files:
            disk.check_name(file)
        if not (result := (audit := Audit(files, may_withhold)).verification()):
            raise _failure(name, store, result.problems)
        held.append((files, audit))
    return held


def open_database(store: Location) -> Database:
    return Database(store, _VERSION, SCHEMA_VERSION)


def _public(files: Mapping[str, bytes], audit: Audit) -> dict[str, bytes]:
    """An empty file goes too, as its digest is not salted."""
    sent = {name: content for name, content in files.items() if name in PUBLIC or not content}
    sent.pop(SALTS, None)
    return sent | {GENERATIONS: b"".join(line_of(each) + b"\n" for each in public_manifests(audit.manifests))}


def _heads(connection: Connection, name: str) -> dict[str, bytes]:
    """The newest line of each log of generations that the name holds."""
    logs = FILES.c.persona == name, FILES.c.name.in_([GENERATIONS, _LATER + GENERATIONS])
    rows = connection.execute(select(FILES).where(*logs))
    return {row.name: line for row in rows for line in lines_of(row.content)[-1:]}


def _is_ancestor(line: bytes, audit: Audit) -> bool:
    if keccak256(line) in audit.roots:
        return True
    stored = manifest_in(line, "what the store holds")
    return any(stands_in_for(stored, own) for own in audit.manifests)


def _has_backup(connection: Connection, name: str) -> bool:
    private = ~_IS_LATER, FILES.c.name.not_in(PUBLIC), func.length(FILES.c.content) > 0
    return bool(connection.scalar(select(func.count()).where(FILES.c.persona == name, *private)))


def _failure(name: str, store: Location, problems: Sequence[str]) -> BankmlError:
    return BankmlError(f"{name!r} in {open_database(store).name} fails verification: {'; '.join(problems)}")


def _checked(name: str) -> str:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= MAX_NAME_LENGTH):
        raise BankmlError(
            f"a published name has 1 to {MAX_NAME_LENGTH} printable characters; give another name"
        )
    return name
