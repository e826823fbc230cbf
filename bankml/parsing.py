"""Reads a stored record from its JSON, and says what is wrong with one that does not fit."""

from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from pydantic import PositiveInt, TypeAdapter, ValidationError

from bankml.errors import BankmlError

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


def first_problem(error: ValidationError) -> str:
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))!r}: {first['msg']}" if first["loc"] else first["msg"]


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
