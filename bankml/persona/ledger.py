"""A persona's files in memory, and the only code that adds a generation to them.

An exchange is three appends: to the salts, the history, and then the generations. A marker stands while they
are made. If it is still there, an exchange that has no generation is a crash's; otherwise somebody added it.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pymerkle import InmemoryTree

from bankml.errors import BankmlError
from bankml.files import atomic_write
from bankml.persona import folder as disk
from bankml.persona.audit import Audit, card_in, parent_of, sha256s
from bankml.persona.records import (
    GENERATIONS,
    HISTORY,
    LOGS,
    MANIFEST_VERSION,
    SALTS,
    Manifest,
    canonical,
    keccak256,
    lines_of,
    new_salt,
    salted_files,
    seal_of,
)


def audited(folder: Path, forgive_unfinished: bool = True) -> tuple[dict[str, bytes], Audit]:
    """Its files, without what a crash left in the logs, and their audit."""
    if not (folder / GENERATIONS).exists() and not (folder / HISTORY).exists():
        raise BankmlError(f"{folder} is not a persona's folder; `bankml persona create` makes one")
    files = {name: (folder / name).read_bytes() for name in disk.listing(folder)}
    interrupted = (folder / disk.WRITING).exists()
    for log in files.keys() & set(LOGS) if interrupted or forgive_unfinished else ():
        files[log] = files[log][: files[log].rfind(b"\n") + 1]
    with suppress(LookupError, TypeError, ValueError, RecursionError):  # the audit will name such damage
        head = json.loads(lines_of(files[GENERATIONS])[-1])
        if interrupted and files[HISTORY].count(b"\n") == head["exchanges"] + 1:
            files[HISTORY] = _without_last_line(files[HISTORY])
        if (interrupted or forgive_unfinished) and _is_unused(lines_of(files[SALTS])[-1], files[GENERATIONS]):
            files[SALTS] = _without_last_line(files[SALTS])
    return files, Audit(files, (folder / disk.WITHHELD).exists())


def first_generation(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """The logs that record these files."""
    manifest = _manifest(0, None, files, sha256s(files), InmemoryTree("sha256"), salt := new_salt())
    return {SALTS: salt + b"\n", GENERATIONS: canonical(manifest) + b"\n"}


class Ledger:
    """Use it only while the folder is locked. It grows by what is added, and reads nothing again."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.seen = folder, disk.listing(folder)
        self.files, self.audit = audited(folder)
        self._history_sha256 = hashlib.sha256(self.files.get(HISTORY, b""))
        self._lengths = {log: len(self.files.pop(log, b"")) for log in LOGS}

    def add_generation(self, lock: int, exchange: bytes | None = None, new: Mapping[str, bytes] = {}) -> None:
        """Of the files here, with `new` ones and one more exchange. After an error, discard the ledger."""
        audit, folder = self.audit, self.folder
        self.files |= new
        if exchange:
            audit.leaves.append(exchange)
            audit.tree.append_entry(exchange)
            self._history_sha256.update(exchange + b"\n")
        digests = sha256s(self.files) | {HISTORY: self._history_sha256.hexdigest()}
        old, salt = audit.manifests[-1], new_salt()
        parent = parent_of(old, audit.roots[-1], salt)
        manifest = _manifest(old.generation + 1, parent, self.files, digests, audit.tree, salt)
        line = canonical(manifest)
        entries = {log: entry for log, entry in zip(LOGS, (salt, exchange, line), strict=True) if entry}
        logged = sum(self._lengths.values()) + sum(len(entry) + 1 for entry in entries.values())
        disk.check_size(len(digests) + 2, sum(map(len, self.files.values())) + logged)

        (folder / disk.WRITING).touch()
        os.fsync(lock)
        os.truncate(folder / HISTORY, self._lengths[HISTORY])
        for name, content in new.items():
            with atomic_write(folder / name) as file:
                file.write(content)
        for log, entry in entries.items():
            disk.append(folder / log, self._lengths[log], entry)
            self._lengths[log] += len(entry) + 1
        (folder / disk.WRITING).unlink()

        audit.manifests.append(manifest)
        audit.roots.append(keccak256(line))
        audit.edits.clear()
        # Only what was written here counts as seen, so that an edit made meanwhile is still found.
        self.seen |= {name: now for name, now in disk.listing(folder).items() if name in (*LOGS, *new)}


def _without_last_line(log: bytes) -> bytes:
    return log[: log.rfind(b"\n", 0, -1) + 1]


def _is_unused(salt: bytes, generations: bytes) -> bool:
    return seal_of(salt).encode() not in generations


def _manifest(
    generation: int,
    parent: str | None,
    files: Mapping[str, bytes],
    digests: dict[str, str],
    tree: InmemoryTree,
    salt: bytes,
) -> Manifest:
    card, size = keccak256(canonical(card_in(files))), tree.get_size()
    newest = tree.get_leaf(size).hex() if size else None
    root, hidden = tree.get_root().hex(), salted_files(digests, salt)
    return Manifest(MANIFEST_VERSION, generation, parent, card, hidden, size, root, newest, seal_of(salt))
