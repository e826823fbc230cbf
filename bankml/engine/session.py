"""One sequence of tokens, and the state that the model keeps of it."""

import threading
from collections.abc import Callable, Iterable

import numpy as np

from bankml.engine.checkpoints import LONGEST_GAP, Checkpoints
from bankml.errors import BankmlError
from bankml.matmul.threads import Threads
from bankml.model.binding import BoundModel, Pass
from bankml.model.graph import Node
from bankml.model.states import BATCH_TOKENS, cache_in, distinct
from bankml.text.checks import checked_ids, is_integer
from bankml_kernels.ops.quantised_cache import fill_cache

# Passes this short have small buffers, and take about as long to write down as to run, so they are kept.
_KEPT_PASS_TOKENS = 16


class Session:
    """Owns the model's state. A call that fails or is interrupted leaves it as it was. Threads take turns.

    Tokens count only once a call has done its work. States that it left half changed are computed again by
    the next call, from a checkpoint and in the same batches, and so to the same bits.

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
        self._ends_batch = bytearray()  # for each token. It may run on past the last.

    @property
    def tokens(self) -> tuple[int, ...]:
        """All that has been fed."""
        return tuple(self._tokens)

    def feed(self, ids: Iterable[int], every: bool = False) -> np.ndarray:
        """Float32 logits (vocabulary,) after the last of `ids`; with `every`, (len(ids), vocabulary)."""
        return self._feed(ids, every, None)

    def feed_in_blocks(self, ids: Iterable[int], after_block: Callable[[], object]) -> np.ndarray:
        """As `feed`, with a call after each block of the model, in each batch of more than a few tokens."""
        return self._feed(ids, False, after_block)

    def rewind(self, length: int) -> None:
        """Forgets all but the first `length` tokens. States that cannot go back start from a checkpoint."""
        with self._lock:
            if not is_integer(length) or not 0 <= length <= len(self._tokens):
                raise BankmlError(f"cannot rewind a session of {len(self._tokens)} tokens to {length!r}")
            start = self._resumable(length)
            self._checkpoints.restore(start)
            self._run(self._tokens[start:length], start)
            del self._tokens[length:]
            self._checkpoints.keep(length)

    def reset(self) -> None:
        self.rewind(0)

    def fill(self, length: int, halves: np.ndarray) -> None:
        """For timing: holds `length` tokens, with these f16 bits, repeated, as their keys and values."""
        self.reset()
        for state in distinct(self.states):
            if not isinstance(state, np.ndarray):
                fill_cache(cache_in(state), halves)
        self._checkpoints.before_pass(0, length)
        self._after_batch(0, length)
        self._tokens[:] = [0] * length
        self.rewind(length)  # leaves a checkpoint here

    def __repr__(self) -> str:
        return f"<Session: {len(self.tokens):,} of {self.context:,} tokens>"

    def _resumable(self, length: int) -> int:
        """The most of the first `length` tokens that it can go on from, without computing any again."""
        return self._checkpoints.latest(length)

    def trace(self, ids: Iterable[int], every: bool = False) -> list[tuple[Node, np.ndarray]]:
        """Feeds `ids` as `feed` does, and returns every result of the last batch."""
        checked = checked_ids(ids, self.model.decoder.vocabulary_size)
        with self._lock:
            self._begin_feeding(checked)
            last = (len(checked) - 1) // BATCH_TOKENS * BATCH_TOKENS
            self._run(checked[:last], len(self._tokens))
            batch, start = checked[last:], len(self._tokens) + last
            try:
                forward = self.pass_of(len(batch), len(batch) if every else 1)
                self._checkpoints.before_pass(start, start + len(batch))
                traced = list(forward.trace(batch, start))
            finally:
                self._drop_long_passes()
            self._after_batch(start, start + len(batch))
            self._tokens += checked
            return traced

    def _feed(self, ids: Iterable[int], every: bool, after_block: Callable[[], object] | None) -> np.ndarray:
        checked = checked_ids(ids, self.model.decoder.vocabulary_size)
        with self._lock:
            self._begin_feeding(checked)
            logits = self._run(checked, len(self._tokens), every, after_block)
            self._tokens += checked
            return logits if every else logits[0]

    def _begin_feeding(self, ids: list[int]) -> None:
        before = len(self._tokens)
        if not ids:
            raise BankmlError("there are no tokens to feed")
        if before + len(ids) > self.context:
            raise BankmlError(
                f"{before:,} tokens and {len(ids):,} more exceed the context of {self.context:,}; "
                "reset the session, or load the model with a larger `context`"
            )
        start = self._resumable(before)
        self._checkpoints.restore(start)
        while start < before:
            end = self._ends_batch.find(1, start, before) + 1 or before
            self._run(self._tokens[start:end], start)
            start = end

    def _run(
        self, ids: list[int], start: int, every: bool = False, after_block: Callable[[], object] | None = None
    ) -> np.ndarray:
        """The logits after each of `ids`, or after the last alone: (rows, vocabulary)."""
        logits = np.empty((len(ids) if every else 1, self.model.decoder.vocabulary_size), np.float32)
        try:
            for at in range(0, len(ids), BATCH_TOKENS):
                batch = ids[at : at + BATCH_TOKENS]
                forward, end = self.pass_of(len(batch), len(batch) if every else 1), start + at + len(batch)
                self._checkpoints.before_pass(start + at, end)
                forward.run(batch, start + at, after_block)
                self._after_batch(start + at, end)
                if len(batch) > 1 or end % LONGEST_GAP == 0:
                    self._checkpoints.keep(end)
                logits[slice(at, at + len(batch)) if every else slice(1)] = forward.logits
        finally:
            self._drop_long_passes()
        return logits

    def _after_batch(self, start: int, end: int) -> None:
        self._ends_batch[start:end] = bytes(end - start - 1) + b"\1"
        self._checkpoints.after_pass(end)

    def pass_of(self, tokens: int, outputs: int = 1) -> Pass:
        if (tokens, outputs) not in self._passes:
            self._drop_long_passes()
            threads = self._threads.for_tokens(tokens)
            self._passes[tokens, outputs] = Pass(self.model, self.states, tokens, outputs, threads)
        return self._passes[tokens, outputs]

    def _drop_long_passes(self) -> None:
        self._passes = {key: kept for key, kept in self._passes.items() if key[0] <= _KEPT_PASS_TOKENS}
