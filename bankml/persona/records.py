"""What a persona's two logs hold. Each line is one record, as RFC 8785 canonical JSON."""

import re
from dataclasses import asdict, dataclass
from typing import Annotated, Any

import rfc8785
from eth_hash.auto import keccak
from pydantic import Field

from bankml.errors import BankmlError

FORMAT_VERSION = 1
CARD, SYSTEM, NOTES, HISTORY, GENERATIONS = (
    "persona.json",
    "system.md",
    "notes.md",
    "history.jsonl",
    "generations.jsonl",
)
PUBLIC = CARD, SYSTEM, GENERATIONS

Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
Count = Annotated[int, Field(ge=0, lt=2**53)]


@dataclass(frozen=True)
class Exchange:
    """The model was told the system prompt, the exchanges in `range(*context)`, and then `user`."""

    number: Count
    time: str
    user: str
    assistant: str
    context: tuple[Count, Count]
    receipt: dict[str, Any]
    salt: str  # so that nobody can confirm a guess at an exchange from its hash


@dataclass(frozen=True)
class Manifest:
    """One generation. It holds nothing that cannot be checked against the files or its parent."""

    version: int
    generation: Count
    parent: Digest | None  # that manifest's root
    card: Digest  # keccak256
    files: dict[str, Digest]  # sha256
    exchanges: Count
    history_root: Digest
    newest_leaf: Digest | None  # a generation adds one exchange at most, so together they list every leaf


def canonical(record: Any) -> bytes:
    try:
        return rfc8785.dumps(record if isinstance(record, dict) else asdict(record))
    except (rfc8785.CanonicalizationError, RecursionError) as error:
        raise BankmlError(f"this cannot be written as canonical JSON: {error}") from error


def keccak256(content: bytes) -> str:
    return keccak(content).hex()


def digest_of(text: Any, what: str) -> str:
    """As people paste one: in either case, with or without 0x."""
    if not (match := re.fullmatch(r"(?:0x)?([0-9a-f]{64})", str(text).strip().lower())):
        raise BankmlError(f"{what} has 64 hexadecimal digits; {text!r} is not one")
    return match[1]


def lines_of(log: bytes) -> list[bytes]:
    """Those that are whole. Only a line feed ends one."""
    return log.split(b"\n")[:-1]
