"""llama.cpp's sampler chain: penalties, top-k, top-p, min-p, temperature and the mt19937 draw.

The stages work on logit values alone, which sort the same whatever the order of equal ones. Only the
drawn rank is then turned into a token id. Any other chain is run by `sampling_chain`.
"""

import math
import secrets
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bankml.errors import BankmlError
from bankml.text.checks import checked_count, checked_id, checked_ids
from bankml.text.sampling_chain import Chain, Twister
from bankml.text.sampling_loops import (
    MOST_BEST,
    Floats,
    contenders,
    descending,
    draw,
    draw_from_best,
    softmax_total,
    top_p_end,
)
from bankml.text.sampling_penalties import penalised
from bankml.text.sampling_settings import ANY_SEED, INT32_MAX, Sampling, is_usual
from bankml.text.ties import token_at_rank
from bankml.text.tokenizer import Tokenizer

_FIRST_SORT = 256  # without top-k, top-p sorts this many of a large vocabulary, and all if they fall short


class Sampler:
    """Draws one reply's tokens. `seed` is the seed in use, so that a random draw can be repeated.

    The penalties count `prompt_ids` too, as llama-server's do. Ids in `suppressed` are never drawn.
    DRY needs the `tokenizer`, to find its sequence breakers.
    """

    def __init__(
        self,
        sampling: Sampling,
        prompt_ids: Iterable[int] = (),
        suppressed: Iterable[int] = (),
        tokenizer: Tokenizer | None = None,
    ) -> None:
        self.sampling = sampling
        self.seed = secrets.randbelow(2**32 - 1) if sampling.seed in ANY_SEED else int(sampling.seed or 0)
        self._twister, prompt = Twister(self.seed), checked_ids(prompt_ids, INT32_MAX)
        penalties = (sampling.repeat_penalty, sampling.frequency_penalty, sampling.presence_penalty)
        window = 0 if penalties == (1, 0, 0) else int(sampling.repeat_last_n)
        self._recent = deque(prompt, maxlen=window)
        self._suppressed = checked_ids(suppressed, INT32_MAX)
        self._chain = None if is_usual(sampling) else Chain(sampling, self.seed, prompt, tokenizer)

    def sample(self, logits: Floats) -> int:
        """Draws from `logits`, (vocabulary,), which are left unchanged, and counts the token as said."""
        logits = _as_logits(logits)
        if self._recent or self._suppressed:
            checked_id(max([*self._recent, *self._suppressed]), logits.size)
            logits = logits.copy()
            logits[self._suppressed] = -np.inf
        if self._chain:
            _largest(logits)
            token = self._chain.sample(logits, self._recent)
        else:
            token = self._choose(penalised(logits, self._recent, self.sampling) if self._recent else logits)
        self._recent.append(token)
        return token

    def _choose(self, logits: Floats) -> int:
        sampling = self.sampling
        top_k, top_p = min(int(sampling.top_k), logits.size), np.float32(sampling.top_p)
        if top_k == 0 and top_p >= 1:  # nothing sorts, so positions are token ids
            return self._draw(logits, _largest(logits))
        if 0 < top_k <= MOST_BEST:
            settings = top_p, np.float32(sampling.min_p), np.float32(sampling.temperature)
            rank, token, ties = draw_from_best(logits, top_k, *settings, self._twister.double())
            if not ties:
                _largest(logits)  # raises
            return token if ties == 1 else token_at_rank(logits, token, rank, top_k)
        sorted_count = top_k or (_FIRST_SORT if logits.size > 4 * _FIRST_SORT else logits.size)
        ids = contenders(logits, sorted_count)
        values = logits[ids]
        largest = _largest(values)
        best = descending(values, sorted_count)
        if top_p < 1:
            total = softmax_total(best if top_k else logits, largest)
            end = top_p_end(best, total, top_p)
            if end == best.size < logits.size and not top_k:
                sorted_count, ids, values = logits.size, np.arange(logits.size), logits
                best = descending(logits, sorted_count)
                end = top_p_end(best, total, top_p)
            best = best[: end + 1]
        rank = self._draw(best, largest)
        equal = ids[values == best[rank]]
        return int(equal[0]) if equal.size == 1 else token_at_rank(logits, equal[0], rank, sorted_count)

    def _draw(self, values: Floats, largest: np.float32) -> int:
        uniform = self._twister.double()
        return draw(
            values, largest, np.float32(self.sampling.min_p), np.float32(self.sampling.temperature), uniform
        )


def _as_logits(logits: Any) -> Floats:
    array = np.asarray(logits)
    if array.ndim != 1 or array.size == 0 or array.dtype.kind not in "fiu":
        raise BankmlError(f"logits must be one row of numbers, not {array.dtype} of shape {array.shape}")
    return np.ascontiguousarray(array, np.float32)


def _largest(logits: Floats) -> np.float32:
    largest = logits.max()  # NaN if any is
    if not math.isfinite(largest):
        raise BankmlError(f"the logits cannot be sampled: their maximum is {largest}")
    return largest


@dataclass(frozen=True)
class LogProbabilities:
    token: int
    log_probability: float
    top: tuple[tuple[int, float], ...]  # (token, log-probability), the most likely first


def log_probabilities(logits: Floats, token: int, top: int = 0) -> LogProbabilities:
    """Natural logarithms under the model's own distribution, before any sampler stage."""
    logits = _as_logits(logits)
    token = checked_id(token, logits.size)
    checked_count("the number of alternatives", top, 0, INT32_MAX)
    largest = _largest(logits)
    log_total = float(largest) + math.log(np.exp(logits - largest).sum(dtype=np.float64))
    best: list[int] = []
    if top:
        ids = contenders(logits, int(top))
        best = ids[np.argsort(-logits[ids], kind="stable")[:top]].tolist()
    alternatives = tuple((other, float(logits[other]) - log_total) for other in best)
    return LogProbabilities(token, float(logits[token]) - log_total, alternatives)
