"""Checks a persona's files against its manifests, and each manifest against its parent."""

import hashlib
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from pymerkle import InmemoryTree

from bankml.errors import BankmlError
from bankml.parsing import json_object
from bankml.persona.card import Card, card_of
from bankml.persona.records import (
    CARD,
    EMPTY,
    GENERATIONS,
    HISTORY,
    LOGS,
    PUBLIC,
    SALTS,
    SYSTEM,
    Manifest,
    canonical,
    digest_of,
    keccak256,
    line_of,
    lines_of,
    manifest_in,
    salted,
    salted_files,
    seal_of,
)

_MOST_LISTED = 10


@dataclass(frozen=True, repr=False)
class Verification:
    """It is true if nothing was altered. `withheld` files were left out of a publish, so were not checked."""

    problems: tuple[str, ...]
    withheld: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return not self.problems

    def __repr__(self) -> str:
        unchecked = [f"Withheld, and so not checked: {', '.join(self.withheld)}."] * bool(self.withheld)
        return "\n".join([*(self.problems or ["Nothing was altered."]), *unchecked])


class Audit:
    """`edits` are changes that a new generation could take in. `damage` is in the logs, and none can."""

    def __init__(self, files: Mapping[str, bytes], may_withhold: bool) -> None:
        lines = lines_of(files.get(GENERATIONS, b""))
        self.roots, self.leaves = list(map(keccak256, lines)), lines_of(files.get(HISTORY, b""))
        self.manifests, self.tree = list[Manifest](), InmemoryTree("sha256")
        self.edits, self.withheld, self.may_withhold = list[str](), list[str](), may_withhold
        self._salts: dict[str | None, bytes] = {
            seal_of(salt): salt for salt in lines_of(files.get(SALTS, b""))
        }
        logs = (name for name in LOGS if files.get(name, b"")[-1:] not in b"\n")
        self.damage = [f"{name} ends in an unfinished line" for name in logs]
        try:
            for number, line in enumerate(lines):
                self.manifests.append(manifest_in(line, f"generation {number} in {GENERATIONS}"))
        except BankmlError as error:
            self.damage.append(str(error))
            return
        if not lines:
            self.damage.append(f"{GENERATIONS} is missing or empty")
            return
        head = self.manifests[-1]
        self.withheld = [name for name in head.files if may_withhold and name not in (*files, *PUBLIC)]
        altered = line_of(head) != lines[-1] or (head.version > 1) != bool(head.seal)
        self.damage += self._links() or [f"generation {head.generation} was altered"] * altered
        if HISTORY not in self.withheld:
            self.damage += self._history(files)
        if problems := self._salt_problems():
            self.damage += problems
        else:
            self.edits += self._files(files)

    def verification(self, root: str | None = None, history_root: str | None = None) -> Verification:
        problems = [*self.damage, *self.edits]
        if root is not None and self.roots[-1:] != [root := digest_of(root, "a root")]:
            numbers = {each: m.generation for each, m in zip(self.roots, self.manifests, strict=False)}
            known = f"that of generation {numbers[root]}" if root in numbers else "unknown here"
            problems.append(f"the expected root is {known}, and not that of the newest generation")
        found = [manifest.history_root for manifest in self.manifests[-1:]]
        if history_root is not None and found != [digest_of(history_root, "a history's root")]:
            problems.append("the history's root is not the expected one")
        return Verification(tuple(problems), tuple(self.withheld))

    def _links(self) -> list[str]:
        first, problems = self.manifests[0], []
        is_first = (first.generation, first.parent, first.exchanges, first.newest_leaf) == (0, None, 0, None)
        if not (is_first or (self.may_withhold and first.seal)):  # a publish may leave out the earliest
            problems.append(f"{GENERATIONS} does not start with a first generation")
        for number, (old, new) in enumerate(pairwise(self.manifests)):
            parent = parent_of(old, self.roots[number], self._salts.get(new.seal, b"") if new.seal else None)
            if (new.parent, new.generation) != (parent, old.generation + 1):
                problems.append(
                    f"generation {new.generation} does not follow from {old.generation}: "
                    "one was altered or removed"
                )
            elif new.exchanges != old.exchanges + 1 and _history_of(new) != _history_of(old):
                problems.append(f"generation {new.generation} rewrites the history")
        return problems[:_MOST_LISTED]

    def _salt_problems(self) -> list[str]:
        sealed = {manifest.seal: manifest.generation for manifest in self.manifests if manifest.seal}
        if not self.may_withhold and (lost := [n for seal, n in sealed.items() if seal not in self._salts]):
            return [f"{SALTS} lacks the salt of generation {_listed(lost)}"]
        return [f"{SALTS} has a salt of no generation"] * bool(self._salts.keys() - sealed.keys())

    def _history(self, files: Mapping[str, bytes]) -> list[str]:
        roots, hashes = [EMPTY], []
        for leaf in self.leaves:
            hashes.append(self.tree.get_leaf(self.tree.append_entry(leaf)).hex())
            roots.append(self.tree.get_root().hex())
        recorded = [new.newest_leaf for old, new in pairwise(self.manifests) if new.exchanges > old.exchanges]
        if hashes != recorded:
            return list(_exchanges(hashes, recorded))
        whole = hashlib.sha256(b"".join(leaf + b"\n" for leaf in self.leaves)).hexdigest()
        if HISTORY not in files or whole != self.manifests[-1].files.get(HISTORY):
            return [f"{HISTORY} is not the file that the newest generation records"]
        wrong = [m.generation for m in self.manifests if roots[m.exchanges :][:1] != [m.history_root]]
        return [f"the history's root is wrong in generation {_listed(wrong)}"] if wrong else []

    def _files(self, files: Mapping[str, bytes]) -> list[str]:
        head, problems = self.manifests[-1], []
        digests = sha256s({name: content for name, content in files.items() if name not in LOGS})
        if head.seal:
            digests = salted_files(digests, self._salts.get(head.seal, b""))
        for name in sorted((head.files.keys() | files.keys()) - {*LOGS, *self.withheld}):
            if name not in files or name not in head.files:
                problems.append(f"{name} was {'added' if name in files else 'removed'}")
            elif digests[name] != head.files[name]:
                problems.append(f"{name} was altered")
        if not problems and keccak256(canonical(card_in(files))) != head.card:
            problems.append(f"the card's hash is wrong in generation {head.generation}")
        return problems


def parent_of(old: Manifest, root: str, salt: bytes | None) -> str:
    """How the next generation names `old`. An unsalted root would confirm a guess at its notes."""
    return root if old.seal or salt is None else salted(root, salt)


def sha256s(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


def card_in(files: Mapping[str, bytes]) -> Card:
    return card_of(json_object(text_of(files, CARD), CARD), text_of(files, SYSTEM))


def text_of(files: Mapping[str, bytes], name: str) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(files.get(name, b"")), "utf-8-sig").read()
    except UnicodeError as error:
        raise BankmlError(f"{name} is not UTF-8 text") from error


def _history_of(manifest: Manifest) -> tuple[object, ...]:
    return manifest.exchanges, manifest.history_root, manifest.newest_leaf, manifest.files.get(HISTORY)


def _exchanges(found: Sequence[str], recorded: Sequence[str | None]) -> Iterator[str]:
    present, known = set(found), set(recorded)
    gone = {number for number, leaf in enumerate(recorded) if leaf not in present}
    new = {number for number, leaf in enumerate(found) if leaf not in known}
    for numbers, verb in (
        (gone & new, "altered"),
        (gone - new, "removed"),
        (new - gone, "added, in no generation"),
    ):
        if numbers:
            yield f"{HISTORY}: exchange {_listed(sorted(numbers))} was {verb}"
    if not gone | new:
        yield f"{HISTORY}: its exchanges were reordered or repeated"


def _listed(numbers: Sequence[int]) -> str:
    more = len(numbers) - _MOST_LISTED
    return ", ".join(map(str, numbers[:_MOST_LISTED])) + f" and {more:,} more" * (more > 0)
