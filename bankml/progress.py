"""The one progress bar, for a terminal, a notebook or a panel.

In a notebook it is a line of text. tqdm's own is a widget, which is an error message once the page reloads.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import tqdm.std

DELAY_SECONDS = 2  # for the bar of work that nobody asked to watch, and that is often quick

Show = Callable[[str], None]  # takes the bar as text, and an empty text at its end
_elsewhere: ContextVar[Show | None] = ContextVar("elsewhere", default=None)


@contextmanager
def bars_shown_by(show: Show) -> Iterator[None]:
    """For the bars that this thread starts."""
    token = _elsewhere.set(show)
    try:
        yield
    finally:
        _elsewhere.reset(token)


def quiet_unless(progress: bool) -> AbstractContextManager[None]:
    """For work, such as loading, that has bars of its own."""
    return nullcontext() if progress else bars_shown_by(lambda text: None)


class Bar(tqdm.std.tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        if show := _elsewhere.get() or _cell_output():
            options |= {"file": _Line(show), "position": 0, "ascii": False}
        options.setdefault("leave", False)
        super().__init__(*arguments, **options)


class _Line:
    """As much of a file as tqdm needs. It starts each drawing with a carriage return."""

    def __init__(self, show: Show) -> None:
        self._show, self._shown = show, ""

    def write(self, text: str) -> None:
        if text.startswith("\r") and text.strip() != self._shown:
            self._shown = text.strip()
            self._show(self._shown)

    def flush(self) -> None:
        pass


def _cell_output() -> Show | None:
    ipython = sys.modules.get("IPython")
    if ipython is None or not hasattr(ipython.get_ipython(), "kernel"):
        return None
    output, shown = ipython.display.DisplayHandle(), False

    def show(text: str) -> None:
        nonlocal shown
        (output.update if shown else output.display)({"text/plain": text}, raw=True)
        shown = True

    return show
