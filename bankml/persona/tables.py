"""Rows of text from the JSONL and CSV files that people bring."""

import csv
import io
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from bankml.errors import BankmlError, errors_as
from bankml.files import read_text
from bankml.text.checks import checked_text

MAX_TABLE_BYTES = 256 << 20
_HEADER_LINES = 20  # a title and empty rows may stand above the header
_JSON, _DELIMITED = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv", ".txt")

Columns = Sequence[Sequence[str]]  # for each, the names that it may have
Record = tuple[str, Mapping[str, Any]]  # where it stands, and its fields


def records_in(source: str | os.PathLike[str], columns: Columns) -> Iterator[Record]:
    path = Path(source).expanduser()
    if path.suffix.lower() not in (*_JSON, *_DELIMITED):
        raise BankmlError(f"{path} must end in one of {', '.join((*_JSON, *_DELIMITED))}")
    text = read_text(path, MAX_TABLE_BYTES)
    return _objects(text, path) if path.suffix.lower() in _JSON else _rows(text, path, columns)


def cells_of(where: str, record: Any, columns: Columns, blank: bool = False) -> tuple[str, ...]:
    """Its text for each column, unchanged. A `blank` cell is an error unless it is allowed."""
    if not isinstance(record, Mapping):
        raise BankmlError(f"{where} must be an object, not {type(record).__name__}")
    cells = []
    for names in columns:
        # The first name is the usual one. A record that has it may well have others, for other things.
        keys = [key for key in record if _plain(key) == names[0]] or [k for k in record if _plain(k) in names]
        if len(keys) != 1:
            problem = f"both {keys[0]!r} and {keys[1]!r}; keep one" if keys else f"no {_either(names)}"
            raise BankmlError(f"{where} has {problem}")
        value = record[keys[0]]
        value = str(value) if type(value) in (int, float) else "" if value is None else value
        if not checked_text(value, f"{where}: {keys[0]}").strip() and not blank:
            raise BankmlError(f"{where}: {keys[0]} is empty")
        cells.append(value)
    return tuple(cells)


def _objects(text: str, path: Path) -> Iterator[Record]:
    """One after another, with any white space between them, or all in one array."""
    decoder, start, end, line = json.JSONDecoder(), 0, 0, 1
    while token := re.compile(r"\S").search(text, end):
        line, start = line + text.count("\n", start, token.start()), token.start()
        with errors_as(f"{path} is not JSON from line {line}", ValueError, RecursionError):
            value, end = decoder.raw_decode(text, start)
        if isinstance(value, list):
            yield from ((f"{path}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value


def _rows(text: str, path: Path, columns: Columns) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TABLE_BYTES))
    lines = io.StringIO(text)
    for above in range(_HEADER_LINES):
        line = lines.readline()
        for delimiter in ",;\t|":
            header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if all(set(names) & set(map(_plain, header)) for names in columns):
                spaced = delimiter != "\t" and f"{delimiter} " in line  # typed by hand, so the rows are too
                reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
                return _under(header, reader, path, above + 1, columns)
    raise BankmlError(f"{path} has no header row with these columns: {'; '.join(map(_either, columns))}")


def _under(header: list[str], reader: Any, path: Path, above: int, columns: Columns) -> Iterator[Record]:
    names, line = list(map(_plain, header)), above + 1
    if twice := [name for column in columns for name in column if names.count(name) > 1]:
        raise BankmlError(f"{path} has two columns named {twice[0]!r}; keep one")
    width = max(place for place, name in enumerate(names) if name) + 1
    try:
        for row in reader:
            if "".join(row[width:]).strip():
                raise BankmlError(
                    f"{path}, line {line} has more cells than the header; put its text in quotes"
                )
            if "".join(row).strip() and list(map(_plain, row)) != names:
                yield f"{path}, line {line}", dict(zip(header, row + [""] * len(header), strict=False))
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise BankmlError(f"{path}, line {line} has a stray or unclosed quote: {error}") from error


def _plain(name: Any) -> str:
    return str(name).strip().lower()


def _either(names: Sequence[str]) -> str:
    return " or ".join(map(repr, names))
