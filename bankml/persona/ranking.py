"""Full-text search, ranked by SQLite's BM25. The index is made in memory, so it is never out of date."""

import re
import sqlite3
import unicodedata
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from bankml.persona.records import Exchange
from bankml.text.checks import checked_count, checked_text

MAX_QUERY_LENGTH = 2000
# Chinese and Japanese put no spaces between words, so each character is indexed as one.
_UNSPACED = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]")


@dataclass(frozen=True)
class Hit:
    """`kind` is "exchange" or "note". `number` counts those from 0, and a higher score is better."""

    kind: str
    number: int
    text: str
    score: float


def ranked(query: str, history: Sequence[Exchange], notes: str, limit: int) -> list[Hit]:
    limit = checked_count("limit", limit, 1)
    checked_text(query, "the query", MAX_QUERY_LENGTH)
    paragraphs = filter(None, map(str.strip, re.split(r"\n\s*\n", notes)))
    documents: list[tuple[str, int, str]] = [
        *(("exchange", each.number, f"{each.user}\n{each.assistant}") for each in history),
        *(("note", number, text) for number, text in enumerate(paragraphs)),
    ]
    # In quotes, nothing is an operator.
    words = " OR ".join(f'"{_indexed(word)}"' for word in re.findall(r'[^\s"\0]+', query)) or '""'
    with closing(sqlite3.connect(":memory:")) as index:
        index.execute(
            "CREATE VIRTUAL TABLE texts USING fts5(text, tokenize='porter unicode61 remove_diacritics 2')"
        )
        index.executemany("INSERT INTO texts VALUES (?)", ([_indexed(text)] for *_, text in documents))
        found = index.execute(
            "SELECT rowid - 1, -rank FROM texts(?) ORDER BY rank, rowid DESC LIMIT ?",
            (words, min(limit, len(documents))),
        )
        return [Hit(*documents[int(place)], score) for place, score in found]


def _indexed(text: str) -> str:
    return _UNSPACED.sub(r" \g<0> ", unicodedata.normalize("NFC", text))
