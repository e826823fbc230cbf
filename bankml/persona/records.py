"""What a persona's logs hold. Each line is a salt, or one record as RFC 8785 canonical JSON."""

import hashlib
import hmac
import re
import secrets
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Annotated, Any

import rfc8785
from eth_hash.auto import keccak
from pydantic import Field

from bankml.errors import BankmlError, errors_as
from bankml.parsing import parse_versioned

MANIFEST_VERSION = 2
CARD = "persona.json"
SYSTEM = "system.md"
NOTES = "notes.md"
HISTORY = "history.jsonl"
GENERATIONS = "generations.jsonl"
SALTS = "generations.salts"
PUBLIC, LOGS = (CARD, SYSTEM, GENERATIONS), (SALTS, HISTORY, GENERATIONS)
EMPTY = hashlib.sha256().hexdigest()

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
    files: dict[str, Digest]  # sha256, and then salted where `is_private`
    exchanges: Count
    history_root: Digest
    newest_leaf: Digest | None  # a generation adds one exchange at most, so together they list every leaf
    seal: Digest | None = None  # the sha256 of this generation's salt; version 1 has no salts


def line_of(manifest: Manifest) -> bytes:
    return canonical({key: value for key, value in asdict(manifest).items() if key != "seal" or value})


def manifest_in(line: bytes, origin: str) -> Manifest:
    return parse_versioned(Manifest, line, origin, "manifest", MANIFEST_VERSION)


def new_salt() -> bytes:
    """One for each generation, so that an earlier copy of the folder is no help in guessing later notes."""
    return secrets.token_hex(16).encode()


def seal_of(salt: bytes) -> str:
    return hashlib.sha256(salt).hexdigest()


def salted(digest: str, salt: bytes) -> str:
    return hmac.new(salt, digest.encode(), "sha256").hexdigest()


def is_private(name: str, digest: str) -> bool:
    """Whether a file's plain digest would confirm a guess at it. Each exchange has a salt of its own."""
    return name not in (*PUBLIC, HISTORY) and digest != EMPTY


def salted_files(digests: Mapping[str, str], salt: bytes) -> dict[str, str]:
    return {name: salted(each, salt) if is_private(name, each) else each for name, each in digests.items()}


def canonical(record: Any) -> bytes:
    with errors_as("this cannot be written as canonical JSON", rfc8785.CanonicalizationError, RecursionError):
        return rfc8785.dumps(record if isinstance(record, dict) else asdict(record))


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
