"""Runs a panel's work on a thread, so that the notebook stays free to hear Cancel."""

import html
import threading
import traceback
from collections.abc import Callable

import ipywidgets as widgets

from bankml.errors import BankmlError
from bankml.progress import bars_shown_by

_TEXT_STYLE = "white-space:pre-wrap;overflow-wrap:anywhere;line-height:1.4"
_ERROR_STYLE = "padding:.5em .9em;border-left:4px solid #c0392b;background:#fdecea;color:#1c2430"


class _CancelledError(Exception):
    pass


Checkpoint = Callable[[], None]  # raises once the work has been cancelled or replaced


def as_text(text: str, style: str = "") -> str:
    """HTML that shows `text` as it is. Dollars are kept apart, or the widget would typeset between them."""
    escaped = html.escape(text.encode(errors="replace").decode()).replace("$", "<span>$</span>")
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{_TEXT_STYLE};{style}">{escaped}</div>'


def as_warning(text: str) -> str:
    return as_text(text, _ERROR_STYLE)


class Background:
    """One piece of work at a time. Starting another cancels the last, and waits for it to stop."""

    def __init__(self, cancel_label: str) -> None:
        self.cancel_button = widgets.Button(description=cancel_label, disabled=True)
        self.cancel_button.on_click(lambda _: self.cancel())
        self.status, self.error = widgets.HTML(), widgets.HTML()
        self._thread: threading.Thread | None = None
        self._cancelled = threading.Event()

    def start(self, work: Callable[[Checkpoint], None]) -> None:
        self._cancelled.set()
        self._cancelled = threading.Event()
        arguments = work, self._cancelled, self._thread
        self._thread = threading.Thread(target=self._run, args=arguments, name="bankml-panel", daemon=True)
        self._thread.start()

    def cancel(self) -> None:
        if self.is_busy:
            self.say("Stopping…")
            self._cancelled.set()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def say(self, text: str) -> None:
        self.status.value = as_text(text)

    @property
    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def _run(
        self, work: Callable[[Checkpoint], None], cancelled: threading.Event, last: threading.Thread | None
    ) -> None:
        def checkpoint() -> None:
            if cancelled.is_set():
                raise _CancelledError

        if last:
            last.join()
        self.error.value, self.cancel_button.disabled = "", False
        try:
            checkpoint()
            # A bar from this thread would land under whichever cell ran last.
            with bars_shown_by(lambda bar: self.say(bar) if bar else None):
                work(checkpoint)
        except _CancelledError:
            self.say("Stopped.")
        except Exception as error:  # Jupyter would show it nowhere
            self.say("Failed.")
            text = str(error) if isinstance(error, BankmlError) else traceback.format_exc()
            self.error.value = as_warning(text)
        finally:
            self.cancel_button.disabled = True
