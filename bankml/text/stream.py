"""Turns generated tokens into text that is safe to show as it arrives."""

import codecs
from collections.abc import Iterable, Sequence
from itertools import compress, count

from bankml.errors import BankmlError
from bankml.text.checks import checked_text
from bankml.text.tokenizer import Tokenizer

MAX_STOP_STRINGS = 256
MAX_STOP_CHARACTERS = 4096


class TextStream:
    """Holds back half a character, and text that may be the start of a stop string.

    The reply ends at an end-of-generation token, or just before the first stop string to be completed.
    Then `stopped` is true, `stop_string` names the string if it was one, and later tokens give nothing.
    Control tokens are spelt out only if `special`, or if they are among those `shown`. A stop string that
    names one sees it all the same.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: str | Iterable[str] | None = (),
        special: bool = False,
        shown: Iterable[str] = (),
    ) -> None:
        self._tokenizer, self._special = tokenizer, special
        self._shown = {text.encode() for text in shown}
        self._stops = checked_stops(stop)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self._visible: list[bool] = []  # for each character that is held
        self.stopped = False
        self.stop_string: str | None = None

    def push(self, token: int) -> str:
        """The text that `token` makes certain."""
        is_shown = bool(self._shown) and self._tokenizer.token_bytes(token) in self._shown
        piece = self._tokenizer.token_bytes(token, self._special or is_shown)
        if self.stopped:
            return ""
        is_last = token in self._tokenizer.end_of_generation
        if self._stops and (is_last or not piece) and (name := self._named(token)):
            self._hold(name, visible=False)
        if not is_last:
            self._hold(self._decoder.decode(piece))
            return self._release(final=False)
        rest = self.flush()
        self.stopped = True
        return rest

    def flush(self) -> str:
        """What is still held back. Call it after the last token."""
        if self.stopped:
            return ""
        self._hold(self._decoder.decode(b"", final=True))
        return self._release(final=True)

    def _named(self, token: int) -> str:
        """The token's text, if a stop string holds it, or is a start of it such as "<|"."""
        text = self._tokenizer.token_bytes(token).decode(errors="replace")
        is_named = any(text in stop or (len(stop) > 1 and text.startswith(stop)) for stop in self._stops)
        return text if is_named else ""

    def _hold(self, text: str, visible: bool = True) -> None:
        self._held += text
        self._visible += [visible] * len(text)

    def _release(self, final: bool) -> str:
        held, visible = self._held, self._visible
        # The text with its hidden tokens and without them, and where each character is in `held`.
        views: list[tuple[str, Sequence[int]]] = [(held, range(len(held) + 1))]
        if not all(visible):
            views.append(("".join(compress(held, visible)), [*compress(count(), visible), len(held)]))
        # Ordered by where they end, so that the cut does not depend on how the text fell into tokens.
        found = [
            (places[at + len(stop) - 1], places[at], stop)
            for text, places in views
            for stop in self._stops
            if (at := text.find(stop)) >= 0
        ]
        if found:
            _, cut, self.stop_string = min(found)
            self.stopped = True
        else:
            starts = (places[may_start(stop, text)] for text, places in views for stop in self._stops)
            cut = len(held) if final else min(starts, default=len(held))
        self._held, self._visible = held[cut:], visible[cut:]
        return "".join(compress(held[:cut], visible))


def may_start(stop: str, text: str) -> int:
    """The first position from which the rest of `text` is the start of `stop`, or else its length."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)


def checked_stops(stop: str | Iterable[str] | None) -> tuple[str, ...]:
    if stop is None:
        return ()
    listed = stop if isinstance(stop, Iterable) and not isinstance(stop, str | bytes) else [stop]
    stops = tuple(checked_text(text, "a stop string") for text in listed)
    if len(stops) > MAX_STOP_STRINGS:
        raise BankmlError(f"there are {len(stops)} stop strings; the limit is {MAX_STOP_STRINGS}")
    if not all(1 <= len(text) <= MAX_STOP_CHARACTERS for text in stops):
        raise BankmlError(f"a stop string must have from 1 to {MAX_STOP_CHARACTERS} characters")
    return stops
