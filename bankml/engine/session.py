"""One sequence of tokens, and the state that the model keeps of it."""

import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from bankml.engine.checkpoints import LONGEST_GAP, Checkpoints, Snapshot
from bankml.errors import BankmlError
from bankml.matmul.threads import Threads
from bankml.model.binding import BoundModel, Pass
from bankml.model.graph import Node
from bankml.text.checks import checked_ids, is_integer
from bankml_kernels.ops.quantised_cache import fill_cache

# llama.cpp's batch. Attention's float order depends on it, so `exact` must split a prompt alike.
BATCH_TOKENS = 512
# Passes this short have small buffers, and take about as long to write down as to run, so they are kept.
_KEPT_PASS_TOKENS = 16


class _Undo(NamedTuple):
    """What the session held before a call: its first `start` tokens, then `tail`."""

    start: int
    tail: list[int]
    states: Snapshot


class Session:
    """Owns the model's state. A call that fails or is interrupted leaves it as it was. Threads take turns.

    `model`, `states`, `pass_of`, `trace`, `fill` and `feed_in_blocks` are for bankml's own higher layers.
    """

    def __init__(self, model: BoundModel, context: int, threads: Threads) -> None:
        self.context = context
        self.model, self._threads = model, threads
        try:
            self.states = model.decoder.new_states(context)
        except MemoryError as error:
            raise BankmlError(f"a context of {context:,} tokens does not fit in memory") from error
        self._checkpoints = Checkpoints(self.states)
        self._tokens: list[int] = []
        self._passes: dict[tuple[int, int], Pass] = {}
        self._lock = threading.RLock()
        # Set while a call changes anything. The next call undoes an unfinished one, since a second
        # interrupt could cut an exception handler short.
        self._undo: _Undo | None = None

    @property
    def tokens(self) -> tuple[int, ...]:
        """All that has been fed."""
        undo = self._undo
        return tuple(self._tokens[: undo.start] + undo.tail if undo else self._tokens)

    def feed(self, ids: Iterable[int], every: bool = False) -> np.ndarray:
        """Float32 logits (vocabulary,) after the last of `ids`; with `every`, (len(ids), vocabulary)."""
        checked = checked_ids(ids, self.model.decoder.vocabulary_size)
        with self._lock:
            self._begin_feeding(checked)
            logits = self._run(checked, every)
            self._undo = None
            return logits if every else logits[0]

    def feed_in_blocks(self, ids: Iterable[int], after_block: Callable[[], object]) -> np.ndarray:
        """As `feed`, with a call after each block of the model, in each batch of more than a few tokens."""
        checked = checked_ids(ids, self.model.decoder.vocabulary_size)
        with self._lock:
            self._begin_feeding(checked)
            (logits,) = self._run(checked, after_block=after_block)
            self._undo = None
            return np.asarray(logits)

    def rewind(self, length: int) -> None:
        """Forgets all but the first `length` tokens. A hybrid model computes them again from a checkpoint."""
        with self._lock:
            self._recover()
            if not is_integer(length) or not 0 <= length <= len(self._tokens):
                raise BankmlError(f"cannot rewind a session of {len(self._tokens)} tokens to {length!r}")
            start = self._resumable(length)
            again = self._tokens[start:length]
            self._undo = _Undo(start, self._tokens[start:], self._checkpoints.snapshot())
            if start < len(self._tokens):
                self._checkpoints.restore(start)
                del self._tokens[start:]
            self._run(again)
            self._checkpoints.keep(length)
            self._undo = None

    def reset(self) -> None:
        self.rewind(0)

    def fill(self, length: int, halves: np.ndarray) -> None:
        """For timing: holds `length` tokens, with these f16 bits, repeated, as their keys and values."""
        self.reset()
        for state in self.states:
            if not isinstance(state, np.ndarray):
                fill_cache(state, halves)
        self._tokens[:] = [0] * length
        self.rewind(length)  # leaves a checkpoint here

    def __repr__(self) -> str:
        return f"<Session: {len(self.tokens):,} of {self.context:,} tokens>"

    def _resumable(self, length: int) -> int:
        """The most of the first `length` tokens that it can go on from, without computing any again."""
        self._recover()
        return length if length == len(self._tokens) else self._checkpoints.latest(length)

    def _recover(self) -> None:
        if undo := self._undo:
            self._checkpoints.put_back(undo.states)
            self._tokens[undo.start :] = undo.tail
            self._undo = None

    def trace(self, ids: Iterable[int], every: bool = False) -> list[tuple[Node, np.ndarray]]:
        """Feeds `ids` as `feed` does, and returns every result of the last batch."""
        checked = checked_ids(ids, self.model.decoder.vocabulary_size)
        with self._lock:
            self._begin_feeding(checked)
            last = (len(checked) - 1) // BATCH_TOKENS * BATCH_TOKENS
            self._run(checked[:last])
            batch = checked[last:]
            try:
                forward = self.pass_of(len(batch), len(batch) if every else 1)
                traced = list(forward.trace(batch, len(self._tokens)))
            finally:
                self._drop_long_passes()
            self._tokens += batch
            self._undo = None
            return traced

    def _begin_feeding(self, ids: list[int]) -> None:
        self._recover()
        before = len(self._tokens)
        if not ids:
            raise BankmlError("there are no tokens to feed")
        if before + len(ids) > self.context:
            raise BankmlError(
                f"{before:,} tokens and {len(ids):,} more exceed the context of {self.context:,}; "
                "reset the session, or load the model with a larger `context`"
            )
        self._undo = _Undo(before, [], self._checkpoints.snapshot())

    def _run(
        self, ids: list[int], every: bool = False, after_block: Callable[[], object] | None = None
    ) -> np.ndarray:
        """The logits after each of `ids`, or after the last alone: (rows, vocabulary)."""
        logits = np.empty((len(ids) if every else 1, self.model.decoder.vocabulary_size), np.float32)
        try:
            for at in range(0, len(ids), BATCH_TOKENS):
                batch = ids[at : at + BATCH_TOKENS]
                forward = self.pass_of(len(batch), len(batch) if every else 1)
                forward.run(batch, len(self._tokens), after_block)
                self._tokens += batch
                if len(batch) > 1 or len(self._tokens) % LONGEST_GAP == 0:
                    self._checkpoints.keep(len(self._tokens))
                logits[slice(at, at + len(batch)) if every else slice(1)] = forward.logits
        finally:
            self._drop_long_passes()
        return logits

    def pass_of(self, tokens: int, outputs: int = 1) -> Pass:
        if (tokens, outputs) not in self._passes:
            self._drop_long_passes()
            threads = self._threads.for_tokens(tokens)
            self._passes[tokens, outputs] = Pass(self.model, self.states, tokens, outputs, threads)
        return self._passes[tokens, outputs]

    def _drop_long_passes(self) -> None:
        self._passes = {key: kept for key, kept in self._passes.items() if key[0] <= _KEPT_PASS_TOKENS}
