"""Checks on the text and token ids that callers pass in."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from bankml.errors import BankmlError

# About two million tokens. The regex engine in `tokenizers` panics after ten million steps back.
MAX_TEXT_CHARACTERS = 8_000_000


def is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def checked_text(text: Any, what: str = "text", limit: int = MAX_TEXT_CHARACTERS) -> str:
    if not isinstance(text, str):
        raise BankmlError(f"{what} must be a str, not {type(text).__name__}")
    if len(text) > limit:
        raise BankmlError(f"{what} has {len(text):,} characters; the limit is {limit:,}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BankmlError(
            f"{what} has a lone surrogate, U+{ord(text[error.start]):04X}, at position {error.start}"
        ) from None
    return text


def checked_id(token: Any, size: int) -> int:
    if not is_integer(token):
        raise BankmlError(f"a token id must be an integer, not {type(token).__name__}")
    if not 0 <= token < size:
        raise BankmlError(f"token id {token} is outside the vocabulary, which runs from 0 to {size - 1}")
    return int(token)


def checked_ids(ids: Any, size: int) -> list[int]:
    listed = ids.tolist() if isinstance(ids, np.ndarray) else ids
    if isinstance(listed, str | bytes) or not isinstance(listed, Iterable):
        raise BankmlError(f"token ids must be a sequence of integers, not {type(listed).__name__}")
    return [checked_id(token, size) for token in listed]


def checked_count(name: str, value: Any, least: int, most: int | None = None) -> int:
    if not is_integer(value) or value < least or (most is not None and value > most):
        span = f"of at least {least}" if most is None else f"from {least} to {most:,}"
        raise BankmlError(f"{name} must be a whole number {span}, not {value!r}")
    return int(value)
