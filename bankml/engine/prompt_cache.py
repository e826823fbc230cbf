"""Keeps the last conversation's session, so that its next turn feeds only what is new."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from bankml.engine.session import BATCH_TOKENS, Session


@dataclass
class CachedSession:
    session: Session
    _prompt: list[int] = field(default_factory=list)
    _logits: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))

    def start(self, prompt: list[int], before_batch: Callable[[], None]) -> tuple[np.ndarray, int]:
        """The logits after `prompt`, and how many of its tokens were not computed again."""
        if prompt == self._prompt and self.session._resumable(len(prompt)) == len(prompt):
            # Feeding the last token alone would round differently, and then a seed would not repeat a reply.
            self.session.rewind(len(prompt))
            return self._logits, len(prompt)
        pairs = zip(self.session.tokens, prompt[:-1], strict=False)
        shared = next((at for at, (old, new) in enumerate(pairs) if old != new), None)
        reused = min(len(self.session.tokens), len(prompt) - 1) if shared is None else shared
        reused, self._prompt = self.session._resumable(reused), []
        self.session.rewind(reused)
        for at in range(reused, len(prompt), BATCH_TOKENS):
            before_batch()
            self._logits = self.session.feed(prompt[at : at + BATCH_TOKENS])
        self.session.rewind(len(prompt))  # leaves a checkpoint here
        self._prompt = prompt
        return self._logits, reused


class PromptCache:
    def __init__(self, new_session: Callable[[], Session]) -> None:
        self._new_session = new_session
        self._idle: deque[CachedSession] = deque(maxlen=1)

    @contextmanager
    def borrow(self) -> Iterator[CachedSession]:
        """While one caller has the session, another gets a new one. So a half-read stream blocks nobody."""
        try:
            cached = self._idle.pop()
        except IndexError:
            cached = CachedSession(self._new_session())
        try:
            yield cached
        finally:
            self._idle.append(cached)

    def clear(self) -> None:
        self._idle.clear()
