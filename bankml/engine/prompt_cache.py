"""Keeps the last conversation's session, so that its next turn feeds only what is new."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bankml.engine.session import Session
from bankml.model.states import BATCH_TOKENS
from bankml.text.sampling import LogProbabilities, log_probabilities

# Scoring holds a row of logits for each token of a batch: 39 MB on Qwen's vocabulary.
SCORED_BATCH_TOKENS = 64


class Started(NamedTuple):
    logits: np.ndarray  # after the prompt
    reused: int  # how many of its tokens were not computed again
    scores: list[LogProbabilities]  # of every token but the first, if they were asked for


@dataclass
class CachedSession:
    """`_prompt` is empty whenever the other fields may not be its own, so an interrupt spoils nothing."""

    session: Session
    _prompt: list[int] = field(default_factory=list)
    _logits: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    _scores: list[LogProbabilities] = field(default_factory=list)
    _rivals: int | None = None

    def start(self, prompt: list[int], before_batch: Callable[[], None], rivals: int | None) -> Started:
        """Unless `rivals` is None, the prompt's tokens are scored, each with that many alternatives."""
        session, has_scores = self.session, rivals in (None, self._rivals)
        if prompt == self._prompt and has_scores and session._resumable(len(prompt)) == len(prompt):
            # Feeding the last token alone would round differently, and then a seed would not repeat a reply.
            session.rewind(len(prompt))
            return Started(self._logits, len(prompt), self._scores.copy())
        if rivals is None:
            reused = session._resumable(_shared(session.tokens, prompt[:-1]))
        else:  # a token's score needs the logits before it, which are not kept
            reused = session._resumable(max(0, _shared(self._prompt, prompt) - 1) if has_scores else 0)
        scores, self._prompt = [] if rivals is None else self._scores[:reused], []
        session.rewind(reused)
        step = BATCH_TOKENS if rivals is None else SCORED_BATCH_TOKENS
        for at in range(reused, len(prompt), step):
            before_batch()
            if rivals is None:
                self._logits = session.feed(prompt[at : at + step])
            else:
                scores += self._scored(prompt[at : at + step], prompt[at + 1 : at + step + 1], rivals)
        session.rewind(len(prompt))  # leaves a checkpoint here
        self._scores, self._rivals = scores, rivals
        self._prompt = prompt
        return Started(self._logits, reused, scores.copy())

    def _scored(self, batch: list[int], following: list[int], rivals: int) -> list[LogProbabilities]:
        rows = self.session.feed(batch, every=True)
        self._logits = rows[-1].copy()
        return [log_probabilities(row, token, rivals) for row, token in zip(rows, following, strict=False)]


def _shared(one: Sequence[int], other: Sequence[int]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (old, new) in pairs if old != new), min(len(one), len(other)))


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
