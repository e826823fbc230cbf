"""Finds special tokens' texts. Gemma 3 has over 6,000, too many to search for one at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from os.path import commonprefix


@dataclass(frozen=True)
class Markers:
    """Texts of one length, no two of which can overlap, so that one pass finds them all."""

    texts: frozenset[str]
    prefix: str
    length: int

    def starts(self, text: str, may_overlap: bool = False) -> Iterator[int]:
        """From the left. A text such as "aa" can still overlap itself."""
        at = 0
        while (at := text.find(self.prefix, at)) >= 0:
            if is_found := text[at : at + self.length] in self.texts:
                yield at
            at += self.length if is_found and not may_overlap else 1


def grouped(texts: Iterable[str]) -> list[Markers]:
    """Only neighbours are grouped, so the order still says which of two overlapping texts wins."""

    def kind(text: str) -> str | tuple[str, int]:
        return text if text[0] in text[1:] else (text[0], len(text))

    groups = (list(group) for _, group in groupby(texts, kind))
    return [Markers(frozenset(group), commonprefix(group), len(group[0])) for group in groups]  # noqa: RUF071
