"""Turns generated tokens into text that is safe to show as it arrives."""

import codecs
from collections.abc import Iterable

from bankml.errors import BankmlError
from bankml.text.checks import checked_text
from bankml.text.tokenizer import Tokenizer

MAX_STOP_STRINGS = 256
MAX_STOP_CHARACTERS = 4096


class TextStream:
    """Holds back half a character, and text that may be the start of a stop string.

    The reply ends at an end-of-generation token, or just before the first stop string to be completed.
    Then `stopped` is true, `stop_string` names the string if it was one, and later tokens give nothing.
    Control tokens are spelt out only if `special`, or if they are among those `shown`.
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
        self.stopped = False
        self.stop_string: str | None = None

    def push(self, token: int) -> str:
        """The text that `token` makes certain."""
        is_shown = bool(self._shown) and self._tokenizer.token_bytes(token) in self._shown
        piece = self._tokenizer.token_bytes(token, self._special or is_shown)
        if self.stopped:
            return ""
        if token in self._tokenizer.end_of_generation:
            rest = self.flush()
            self.stopped = True
            return rest
        return self._release(self._decoder.decode(piece), final=False)

    def flush(self) -> str:
        """What is still held back. Call it after the last token."""
        return "" if self.stopped else self._release(self._decoder.decode(b"", final=True), final=True)

    def _release(self, new_text: str, final: bool) -> str:
        text = self._held + new_text
        # Ordered by where they end, so that the cut does not depend on how the text fell into tokens.
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            _, cut, self.stop_string = min(found)
            self.stopped = True
            return text[:cut]
        cut = len(text) if final else min((may_start(stop, text) for stop in self._stops), default=len(text))
        self._held = text[cut:]
        return text[:cut]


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
