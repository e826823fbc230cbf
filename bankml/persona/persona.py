"""A persona's folder, as a user sees it."""

import json
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from bankml.engine import Engine, Reply
from bankml.errors import BankmlError, errors_as
from bankml.files import read_text
from bankml.parsing import json_object, parse_json
from bankml.persona import folder as disk
from bankml.persona.audit import Audit, Verification, card_in, text_of
from bankml.persona.card import MAX_CARD_BYTES, Card, card_of
from bankml.persona.ledger import Ledger, audited, first_generation
from bankml.persona.proofs import proof_of
from bankml.persona.ranking import Hit, ranked
from bankml.persona.records import CARD, HISTORY, LOGS, NOTES, SYSTEM, Exchange, Manifest, canonical
from bankml.persona.window import Window
from bankml.text.checks import checked_text, is_integer

Described = Mapping[str, Any] | str | os.PathLike[str]


class Persona:
    """Everything but `verify` and `commit` refuses a folder that differs from its newest generation."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self._ledger: Ledger | None = None
        self._window: Window | None = None
        if not self.folder.is_dir():
            raise BankmlError(f"there is no folder {self.folder}; `bankml persona create` makes a persona")

    @classmethod
    def create(cls, folder: str | os.PathLike[str], persona: Described, system: str = "") -> "Persona":
        """`persona` is a dict or a JSON file. `system` takes the place of the system prompt in it."""
        with errors_as("the persona cannot be written as JSON", TypeError, ValueError, RecursionError):
            text = json.dumps(described_by(persona), ensure_ascii=False, indent=2) + "\n"
        texts = {CARD: checked_text(text, "the persona"), SYSTEM: checked_text(system, "system")}
        files = {name: text.encode() for name, text in texts.items()} | {NOTES: b"", HISTORY: b""}
        disk.write_new(Path(folder).expanduser().resolve(), files | first_generation(files))
        return cls(folder)

    @property
    def card(self) -> Card:
        """Its name, system prompt and voice examples."""
        with self._open() as (ledger, _):
            return card_in(ledger.files)

    @property
    def manifest(self) -> Manifest:
        with self._open() as (ledger, _):
            return ledger.audit.manifests[-1]

    @property
    def root(self) -> str:
        """The keccak256 of the newest manifest. It commits to every file and every generation."""
        with self._open() as (ledger, _):
            return ledger.audit.roots[-1]

    @property
    def history_root(self) -> str:
        return self.manifest.history_root

    @property
    def history(self) -> list[Exchange]:
        return self._exchanges(slice(None))

    @property
    def notes(self) -> str:
        with self._open(needs=[NOTES]) as (ledger, _):
            return text_of(ledger.files, NOTES)

    def chat(self, engine: Engine, text: str, **options: Any) -> Reply:
        """The next turn, which is added to the history. `options` are those of `Engine.chat`."""
        self._window = self._window or Window(self)
        messages = self._window.prompt(engine, text, options)
        self._window.add(text, reply := engine.chat(messages, **options))
        return reply

    def note(self, text: str) -> None:
        """Adds a paragraph to the notes."""
        if not checked_text(text, "a note").strip():
            raise BankmlError("the note is empty")
        with self._open(writing=True) as (ledger, lock):
            old = ledger.files.get(NOTES, b"")
            gap = b"" if not old else b"\n" if old.endswith(b"\n") else b"\n\n"
            ledger.add_generation(lock, new={NOTES: old + gap + text.strip().encode() + b"\n"})

    def commit(self) -> list[str]:
        """Makes a generation of the files that were edited by hand, if any were, and says what changed."""
        with self._open(writing=True, edited=True) as (ledger, lock):
            unsalted = not ledger.audit.manifests[-1].seal
            if edits := [*ledger.audit.edits, *["its digests were salted"] * unsalted]:
                ledger.add_generation(lock)
            return edits

    def verify(self, root: str | None = None) -> Verification:
        """Reads every file again. Only a `root` from elsewhere can expose a folder that was forged whole."""
        with disk.locked(self.folder):
            _, audit = audited(self.folder, forgive_unfinished=False)
        return audit.verification(root)

    def search(self, query: str, limit: int = 10) -> list[Hit]:
        """Exchanges and paragraphs of notes, the best match first."""
        return ranked(query, self.history, self.notes, limit)

    def prove(self, number: int) -> dict[str, Any]:
        """Plain JSON that shows one exchange to be under `history_root`, and shows no other."""
        with self._open(needs=[HISTORY]) as (ledger, _):
            leaves = ledger.audit.leaves
            if not (is_integer(number) and 0 <= number < len(leaves)):
                raise BankmlError(f"there is no exchange {number!r} among {len(leaves):,}, counted from 0")
            return proof_of(ledger.audit.tree, leaves[number], int(number))

    def __repr__(self) -> str:
        return f"<Persona in {self.folder.name!r}>"

    def _exchanges(self, part: slice) -> list[Exchange]:
        with self._open(needs=[HISTORY]) as (ledger, _):
            return [parse_json(Exchange, leaf, HISTORY, "history") for leaf in ledger.audit.leaves[part]]

    def _record(self, text: str, reply: Reply, context: tuple[int, int]) -> None:
        receipt, now = asdict(reply.receipt), datetime.now(UTC).isoformat(timespec="seconds")
        with self._open(writing=True) as (ledger, lock):
            number = len(ledger.audit.leaves)
            exchange = Exchange(number, now, text, reply.text, context, receipt, secrets.token_hex(16))
            ledger.add_generation(lock, canonical(exchange))

    def _contents(self) -> tuple[dict[str, bytes], Audit]:
        """Every file, read afresh and verified."""
        with disk.locked(self.folder):
            files, audit = audited(self.folder)
        self._refuse_altered(audit, edited=False)
        return files, audit

    @contextmanager
    def _open(
        self, writing: bool = False, edited: bool = False, needs: Sequence[str] = ()
    ) -> Iterator[tuple[Ledger, int]]:
        with disk.locked(self.folder) as lock:
            ledger, self._ledger = self._ledger, None  # kept only if the block succeeds
            if ledger is None or ledger.seen != disk.listing(self.folder):
                ledger = Ledger(self.folder)
            self._refuse_altered(ledger.audit, edited)
            if withheld := [name for name in ledger.audit.withheld if writing or name in needs]:
                raise BankmlError(
                    f"{', '.join(withheld)} was withheld when this persona was published. Ask for a copy "
                    f"that has it, or start afresh from its card: bankml persona create NEW {self.folder}"
                )
            yield ledger, lock
            self._ledger = ledger

    def _refuse_altered(self, audit: Audit, edited: bool) -> None:
        if audit.damage:
            raise BankmlError(f"the persona in {self.folder} is damaged: {'; '.join(audit.damage)}")
        if audit.edits and not edited:
            raise BankmlError(
                f"in {self.folder}, {'; '.join(audit.edits)}. If that was meant, run `bankml persona commit`"
            )


def described_by(persona: "Described | Persona") -> Mapping[str, Any]:
    """The persona's JSON: as given, from a file, or from the card of a persona's folder."""
    if isinstance(persona, str | os.PathLike) and not (path := Path(persona).expanduser()).is_dir():
        return json_object(read_text(path, MAX_CARD_BYTES), str(path))
    return persona if isinstance(persona, Mapping) else asdict(opened(persona).card)


def card_from(persona: "Described | Persona") -> Card:
    return card_of(described_by(persona))


def files_of(persona: "Described | Persona") -> list[Path]:
    """What is read to know a persona, and so is never an output."""
    if not isinstance(persona, Persona | str | os.PathLike):
        return []
    path = persona.folder if isinstance(persona, Persona) else Path(persona).expanduser()
    return [path, *(path / name for name in (CARD, SYSTEM, NOTES, *LOGS))]


def opened(persona: Any) -> Persona:
    if not isinstance(persona, Persona | str | os.PathLike):
        raise BankmlError(f"expected a Persona or its folder, not {type(persona).__name__}")
    return persona if isinstance(persona, Persona) else Persona(persona)
