"""A persona's files in memory, and the only code that adds a generation to them.

An exchange is two appends: to the history, and then to the generations. A marker stands while they are made.
If it is still there, an exchange that has no generation is a crash's; otherwise somebody added it.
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
from bankml.persona.audit import Audit, card_in
from bankml.persona.records import (
    FORMAT_VERSION,
    GENERATIONS,
    HISTORY,
    Manifest,
    canonical,
    keccak256,
    lines_of,
)


def audited(folder: Path, forgive_unfinished: bool = True) -> tuple[dict[str, bytes], Audit]:
    """Its files, without what a crash left in the logs, and their audit."""
    if not (folder / GENERATIONS).exists() and not (folder / HISTORY).exists():
        raise BankmlError(f"{folder} is not a persona's folder; `bankml persona create` makes one")
    files = {name: (folder / name).read_bytes() for name in disk.listing(folder)}
    interrupted = (folder / disk.WRITING).exists()
    for log in files.keys() & {HISTORY, GENERATIONS} if interrupted or forgive_unfinished else ():
        files[log] = files[log][: files[log].rfind(b"\n") + 1]
    with suppress(LookupError, TypeError, ValueError):  # the audit will name such damage
        if (
            interrupted
            and files[HISTORY].count(b"\n") == json.loads(lines_of(files[GENERATIONS])[-1])["exchanges"] + 1
        ):
            files[HISTORY] = files[HISTORY][: files[HISTORY].rfind(b"\n", 0, -1) + 1]
    return files, Audit(files, (folder / disk.WITHHELD).exists())


def first_generation(files: Mapping[str, bytes]) -> bytes:
    return canonical(_manifest(0, None, files, _sha256s(files), InmemoryTree("sha256"))) + b"\n"


class Ledger:
    """Use it only while the folder is locked. It grows by what is added, and reads nothing again."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.seen = folder, disk.listing(folder)
        self.files, self.audit = audited(folder)
        history, generations = (self.files.pop(log, b"") for log in (HISTORY, GENERATIONS))
        self._history_sha256, self._lengths = hashlib.sha256(history), [len(history), len(generations)]

    def add_generation(self, lock: int, exchange: bytes | None = None, new: Mapping[str, bytes] = {}) -> None:
        """Of the files here, with `new` ones and one more exchange. After an error, discard the ledger."""
        audit, folder = self.audit, self.folder
        self.files |= new
        if exchange:
            audit.leaves.append(exchange)
            audit.tree.append_entry(exchange)
            self._history_sha256.update(exchange + b"\n")
        digests = _sha256s(self.files) | {HISTORY: self._history_sha256.hexdigest()}
        manifest = _manifest(len(audit.roots), audit.roots[-1], self.files, digests, audit.tree)
        line = canonical(manifest)
        added = len(exchange or b"") + len(line) + 2
        disk.check_size(len(digests) + 1, sum(map(len, self.files.values())) + sum(self._lengths) + added)

        (folder / disk.WRITING).touch()
        os.fsync(lock)
        os.truncate(folder / HISTORY, self._lengths[0])
        for name, content in new.items():
            with atomic_write(folder / name) as file:
                file.write(content)
        for place, (log, entry) in enumerate([(HISTORY, exchange), (GENERATIONS, line)]):
            if entry:
                disk.append(folder / log, self._lengths[place], entry)
                self._lengths[place] += len(entry) + 1
        (folder / disk.WRITING).unlink()

        audit.manifests.append(manifest)
        audit.roots.append(keccak256(line))
        audit.edits.clear()
        # Only what was written here counts as seen, so that an edit made meanwhile is still found.
        self.seen |= {
            name: now for name, now in disk.listing(folder).items() if name in (HISTORY, GENERATIONS, *new)
        }


def _sha256s(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


def _manifest(
    generation: int,
    parent: str | None,
    files: Mapping[str, bytes],
    digests: dict[str, str],
    tree: InmemoryTree,
) -> Manifest:
    card, size = keccak256(canonical(card_in(files))), tree.get_size()
    newest = tree.get_leaf(size).hex() if size else None
    return Manifest(FORMAT_VERSION, generation, parent, card, digests, size, tree.get_root().hex(), newest)
