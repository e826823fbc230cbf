"""The KL divergence that comes of changing one matrix. Only the blocks from that one on are run again."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from bankml.architectures.storage import place_of
from bankml.bench.machine import available_memory_bytes
from bankml.engine import Engine
from bankml.errors import BankmlError
from bankml.gguf import Format, Tensor
from bankml.gguf.importance import Imatrix
from bankml.gguf.requantised import origin_of, requantised
from bankml.hub.in_memory import quantised
from bankml.hub.requantising import Source
from bankml.model.binding import BoundModel, Pass, bind
from bankml.model.config import EMBEDDINGS
from bankml.model.decoder import read_decoder
from bankml.quantising.journal import Journal
from bankml_kernels.runtime.memory import aligned_zeros

DEFAULT_WINDOW, DEFAULT_WINDOWS, MAX_WINDOW = 128, 4, 4096
_LARGEST_EXPONENT = 80  # of float32's exp


class _Reference(NamedTuple):
    """One window, as the unchanged model sees it."""

    entering: dict[int, np.ndarray]  # each block but the first: (tokens, width)
    logits: np.ndarray  # (scored tokens, vocabulary)
    probabilities: np.ndarray


class Trials:
    """`ids` is (windows, tokens). The second half of each window is scored, as in `quality`."""

    def __init__(self, engine: Engine, ids: np.ndarray, imatrix: Imatrix | None) -> None:
        self._engine, self._ids, self._imatrix = engine, ids, imatrix
        self._scored, config = ids.shape[1] // 2, engine.model.decoder.config
        needed = 4 * ids.size * (config.vocabulary + config.layers * config.width)
        if needed > (free := available_memory_bytes()):
            raise BankmlError(
                f"the reference's predictions for {ids.size:,} tokens need {needed / 1e9:.1f} GB, and "
                f"{free / 1e9:.1f} GB is free; use fewer windows"
            )
        self.source = Source.of(origin_of(engine.file))
        self.journal = Journal(engine, ids)

    def key(self, name: str, format: Format) -> tuple[object, ...]:
        """In the journal. The importance of other matrices plays no part."""
        return name, format, self.source.originals[name].importance(format, self._imatrix)

    def kl(self, name: str, format: Format) -> np.ndarray:
        """In nats, for each scored token, with this one matrix in this format."""
        original = self.source.originals[name]
        return self.journal.entry(
            self.key(name, format), lambda: self._run(quantised(original, format, self._imatrix))
        )

    def _run(self, tensor: Tensor) -> np.ndarray:
        engine, file = self._engine, self._engine.file
        changed = requantised(file, {tensor.name: tensor}, file.metadata, file.value_types)
        decoder = read_decoder(changed, engine.context, engine.kv)
        model = bind(decoder, (), engine.prefill_threads, engine.model)
        # Blocks that take more than the one before gives them cannot start in the middle.
        is_whole = tensor.name == EMBEDDINGS or decoder.per_layer or decoder.config.shared_kv_layers
        layer = 0 if is_whole else place_of(tensor.name)[0]
        first = len(decoder.blocks) - 1 if layer is None else layer
        tail = _Tail(model, first, self._ids.shape[1], self._scored, engine.prefill_threads)
        kl: list[float] = []
        for ids, reference in zip(self._ids, self._references, strict=True):
            tail.clear()
            if first:
                tail.forward.run_from(reference.entering[first], 0)
            else:
                tail.forward.run(ids.tolist(), 0)
            if not np.isfinite(tail.forward.logits).all():
                raise BankmlError(f"with {tensor.name} in {tensor.format}, the logits are NaN or infinite")
            kl += map(divergence, reference.probabilities, reference.logits, tail.forward.logits)
        return np.array(kl)

    @cached_property
    def _references(self) -> list[_Reference]:
        engine = self._engine
        whole = _Tail(engine.model, 0, self._ids.shape[1], self._scored, engine.prefill_threads)
        return [_reference_of(whole, ids.tolist()) for ids in self._ids]


class _Tail:
    """The blocks from `first` on, and the output."""

    def __init__(self, model: BoundModel, first: int, tokens: int, outputs: int, threads: int) -> None:
        decoder = replace(model.decoder, blocks=model.decoder.blocks[first:])
        self._states = decoder.new_states(tokens, batch=tokens)
        self.forward = Pass(replace(model, decoder=decoder), self._states, tokens, outputs, threads)

    def clear(self) -> None:
        """A KV cache is written over from the start. Any other state would carry on."""
        for state in self._states:
            if isinstance(state, np.ndarray):
                state[:] = 0


def _reference_of(whole: _Tail, ids: list[int]) -> _Reference:
    entering, forward = dict[int, np.ndarray](), whole.forward
    whole.clear()
    forward.run(ids, 0, lambda: entering.setdefault(len(entering) + 1, forward.residual.copy()))
    if not np.isfinite(forward.logits).all():
        raise BankmlError("the unchanged model gives logits that are NaN or infinite")
    probabilities = aligned_zeros(forward.logits.shape, np.float32)
    for row, logits in zip(probabilities, forward.logits, strict=True):
        row[:] = np.exp(log_softmax(logits.astype(np.float64)))
    return _Reference(entering, forward.logits.copy(), probabilities)


def divergence(probabilities: np.ndarray, expected: np.ndarray, logits: np.ndarray) -> float:
    """KL is log E[exp(d)] for the change d in the logits, less its mean. So it needs no second softmax, and
    nothing large cancels, which lets it run in float32.
    """
    change = logits - expected
    change -= np.einsum("i,i", probabilities, change)
    np.minimum(change, _LARGEST_EXPONENT, out=change)
    excess = np.exp(change)
    excess -= 1
    excess -= change
    return float(np.log1p(max(0.0, np.einsum("i,i", probabilities, excess))))
