"""Results that a terminal prints as text and a notebook shows as a page, and functions that return them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import wraps
from inspect import signature
from typing import Any, ParamSpec, TypeVar

from bankml.report.document import Block, Document, printable, to_html_fragment
from bankml.report.plain import to_text

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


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


def returning(
    result: Callable[[Any], Result], measure: Callable[Arguments, Any]
) -> Callable[Arguments, Result]:
    """`measure`, with its signature and docstring, but its record inside a `result`."""

    @wraps(measure)
    def public(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        return result(measure(*arguments, **options))

    vars(public)["__signature__"] = signature(measure).replace(return_annotation=result)
    public.__module__ = result.__module__  # where pickle will look for it, as a process pool needs
    return public
