"""One sequence of tokens, and the state that the model keeps of it."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from bankml.engine.checkpoints import LONGEST_GAP, Checkpoints
from bankml.errors import BankmlError
from bankml.matmul.threads import Threads
from bankml.model.binding import BoundModel, Pass
from bankml.model.graph import Node
from bankml.text.checks import checked_ids, is_integer

# llama.cpp's batch. Attention's float order depends on it, so `exact` must split a prompt alike.
BATCH_TOKENS = 512
# Passes this short have small buffers, and take about as long to write down as to run, so they are kept.
_KEPT_PASS_TOKENS = 16


class Session:
    """Owns the model's state. A call that fails or is interrupted leaves it as it was. Threads take turns."""

    def __init__(self, model: BoundModel, context: int, threads: Threads) -> None:
        self.context = context
        self._model, self._threads = model, threads
        try:
            self._states = model.decoder.new_states(context)
        except MemoryError as error:
            raise BankmlError(f"a context of {context:,} tokens does not fit in memory") from error
        self._checkpoints = Checkpoints(self._states)
        self._tokens: list[int] = []
        self._passes: dict[tuple[int, int], Pass] = {}
        self._lock = threading.RLock()

    @property
    def tokens(self) -> tuple[int, ...]:
        """All that has been fed."""
        return tuple(self._tokens)

    def feed(self, ids: Iterable[int], every: bool = False) -> np.ndarray:
        """Float32 logits (vocabulary,) after the last of `ids`; with `every`, (len(ids), vocabulary)."""
        with self._feeding(ids) as batches:
            rows = []
            for batch in batches:
                forward = self._pass(len(batch), len(batch) if every else 1)
                forward.run(batch, len(self._tokens))
                self._tokens += batch
                if len(batch) > 1 or len(self._tokens) % LONGEST_GAP == 0:
                    self._checkpoints.keep(len(self._tokens))
                rows.append(forward.logits.copy())
            return np.concatenate(rows) if every else rows[-1][0]

    def rewind(self, length: int) -> None:
        """Forgets all but the first `length` tokens. A hybrid model computes them again from a checkpoint."""
        with self._lock:
            if not is_integer(length) or not 0 <= length <= len(self._tokens):
                raise BankmlError(f"cannot rewind a session of {len(self._tokens)} tokens to {length!r}")
            start = self._resumable(length)
            again = self._tokens[start:length]
            if start < len(self._tokens):
                try:
                    self._go_back(start)
                except BaseException:
                    self._go_back(0)  # the states may be half restored
                    raise
            if again:
                self.feed(again)
            self._checkpoints.keep(length)

    def reset(self) -> None:
        self.rewind(0)

    def __repr__(self) -> str:
        return f"<Session: {len(self._tokens):,} of {self.context:,} tokens>"

    def _resumable(self, length: int) -> int:
        """The most of the first `length` tokens that it can go on from, without computing any again."""
        return length if length == len(self._tokens) else self._checkpoints.latest(length)

    def _go_back(self, length: int, states: np.ndarray | None = None) -> None:
        self._checkpoints.restore(length, states)
        del self._tokens[length:]

    def _trace(self, ids: Iterable[int], every: bool = False) -> list[tuple[Node, np.ndarray]]:
        """Feeds `ids` as `feed` does, and returns every result of the last batch."""
        with self._feeding(ids) as (*earlier, batch):
            for part in earlier:
                self.feed(part)
            traced = list(self._pass(len(batch), len(batch) if every else 1).trace(batch, len(self._tokens)))
            self._tokens += batch
            return traced

    @contextmanager
    def _feeding(self, ids: Iterable[int]) -> Iterator[list[list[int]]]:
        checked = checked_ids(ids, self._model.decoder.vocabulary_size)
        with self._lock:
            before = len(self._tokens)
            if not checked:
                raise BankmlError("there are no tokens to feed")
            if before + len(checked) > self.context:
                raise BankmlError(
                    f"{before:,} tokens and {len(checked):,} more exceed the context of {self.context:,}; "
                    "reset the session, or load the model with a larger `context`"
                )
            states = self._checkpoints.copy()
            try:
                yield [checked[at : at + BATCH_TOKENS] for at in range(0, len(checked), BATCH_TOKENS)]
            except BaseException:
                self._go_back(before, states)
                raise
            finally:
                self._drop_long_passes()

    def _pass(self, tokens: int, outputs: int = 1) -> Pass:
        if (tokens, outputs) not in self._passes:
            self._drop_long_passes()
            threads = self._threads.for_tokens(tokens)
            self._passes[tokens, outputs] = Pass(self._model, self._states, tokens, outputs, threads)
        return self._passes[tokens, outputs]

    def _drop_long_passes(self) -> None:
        self._passes = {key: kept for key, kept in self._passes.items() if key[0] <= _KEPT_PASS_TOKENS}
