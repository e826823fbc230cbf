"""Writes a record as JSON and reads it back, and says what is wrong with one that does not fit."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import PositiveInt, TypeAdapter, ValidationError

from bankml.errors import BankmlError, errors_as
from bankml.files import read_text

Record = TypeVar("Record")


@dataclass(frozen=True)
class _Versioned:
    version: PositiveInt


def parse_json(kind: type[Record], text: str | bytes, origin: str, noun: str) -> Record:
    try:
        return _adapter(kind).validate_json(text, strict=True)  # type: ignore[arg-type]
    except ValidationError as error:
        raise BankmlError(f"{origin} is damaged or is not a bankml {noun}: {first_problem(error)}") from error


def parse_versioned(kind: type[Record], text: str | bytes, origin: str, noun: str, newest: int) -> Record:
    if (version := parse_json(_Versioned, text, origin, noun).version) > newest:
        raise BankmlError(
            f"{origin} is a version {version} {noun}, and this bankml reads up to version {newest}; "
            "upgrade bankml to open it"
        )
    return parse_json(kind, text, origin, noun)


def read_versioned(kind: type[Record], path: Path, most_bytes: int, noun: str, newest: int = 1) -> Record:
    return parse_versioned(kind, read_text(path, most_bytes), str(path), noun, newest)


def dump_json(record: Any, **options: Any) -> bytes:
    return _adapter(record.__class__).dump_json(record, **options) + b"\n"


def json_object(text: str, origin: str) -> dict[str, Any]:
    with errors_as(f"{origin} is not valid JSON", ValueError, RecursionError):
        value = json.loads(text)
    if not isinstance(value, dict):
        raise BankmlError(f"{origin} must be a JSON object, not {type(value).__name__}")
    return value


def first_problem(error: ValidationError) -> str:
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))!r}: {first['msg']}" if first["loc"] else first["msg"]


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
