"""A result that a terminal prints as text, and a notebook shows as a page."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from bankml.report.document import Block, Document, printable, to_html_fragment
from bankml.report.plain import to_text


class Shown(ABC):
    @abstractmethod
    def _blocks(self) -> Iterator[Block]: ...

    @abstractmethod
    def _subject(self) -> str: ...

    def _document(self) -> Document:
        return Document(type(self).__name__, list(self._blocks()))

    def __str__(self) -> str:
        return to_text(self._blocks())

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {printable(self._subject())}>"

    def _repr_html_(self) -> str:
        return to_html_fragment(self._document())
