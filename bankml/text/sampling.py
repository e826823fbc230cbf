"""llama.cpp's sampler chain: penalties, top-k, top-p, min-p, temperature and the mt19937 draw.

The stages work on logit values alone, which sort the same whatever the order of equal ones. Only the
drawn rank is then turned into a token id.
"""

import math
import secrets
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bankml.errors import BankmlError
from bankml.text.checks import checked_id, checked_ids, is_integer
from bankml.text.sampling_loops import Floats, contenders, descending, draw, softmax_total, top_p_end
from bankml.text.ties import token_at_rank

_FIRST_SORT = 256  # without top-k, top-p sorts this many of a large vocabulary, and all if they fall short
_INT32_MAX = 2**31 - 1
_FLOAT32 = np.finfo(np.float32)
_NUMBER = (int, float, np.integer, np.floating)
_ANY_SEED = (None, -1, 2**32 - 1)  # the numbers are llama.cpp's way of asking for a random one
_RANGES = {
    "temperature": (0.0, float(_FLOAT32.max)),
    "top_k": (0, _INT32_MAX),
    "top_p": (0.0, 1.0),
    "min_p": (0.0, 1.0),
    "repeat_penalty": (float(_FLOAT32.tiny), float(_FLOAT32.max)),
    "repeat_last_n": (0, _INT32_MAX),
    "frequency_penalty": (float(_FLOAT32.min), float(_FLOAT32.max)),
    "presence_penalty": (float(_FLOAT32.min), float(_FLOAT32.max)),
}


@dataclass(frozen=True)
class Sampling:
    """Sampler settings, with llama.cpp's defaults."""

    temperature: float = 0.8  # 0 takes the most likely token
    top_k: int = 40  # 0 is off
    top_p: float = 0.95  # 1 is off
    min_p: float = 0.05  # 0 is off
    repeat_penalty: float = 1.0  # 1 is off
    repeat_last_n: int = 64  # how many tokens the three penalties look back over
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    seed: int | None = None  # None picks one

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            _check_range(name, getattr(self, name), low, high)
        if self.seed is not None:
            _check_range("seed", self.seed, -1, 2**32 - 1)


def _check_range(name: str, value: Any, low: float, high: float) -> None:
    if isinstance(low, int):
        if not is_integer(value) or not low <= value <= high:
            raise BankmlError(f"{name} must be an integer from {low} to {high}, not {value!r}")
    elif isinstance(value, bool) or not isinstance(value, _NUMBER) or not low <= value <= high:
        raise BankmlError(f"{name} must be a number from {low:.3g} to {high:.3g}, not {value!r}")


class Sampler:
    """Draws one reply's tokens. `seed` is the seed in use, so that a random draw can be repeated.

    The penalties count `prompt_ids` too, as llama-server's do. Ids in `suppressed` are never drawn.
    """

    def __init__(
        self, sampling: Sampling, prompt_ids: Iterable[int] = (), suppressed: Iterable[int] = ()
    ) -> None:
        self.sampling = sampling
        self.seed = secrets.randbelow(2**32 - 1) if sampling.seed in _ANY_SEED else int(sampling.seed or 0)
        self._generator = np.random.MT19937()
        # RandomState seeds as std::mt19937 does; MT19937(seed) would hash the seed first.
        self._generator.state = np.random.RandomState(self.seed).get_state(legacy=False)  # type: ignore[assignment]
        penalties = (sampling.repeat_penalty, sampling.frequency_penalty, sampling.presence_penalty)
        window = 0 if penalties == (1, 0, 0) else int(sampling.repeat_last_n)
        self._recent = deque(checked_ids(prompt_ids, _INT32_MAX), maxlen=window)
        self._suppressed = checked_ids(suppressed, _INT32_MAX)

    def sample(self, logits: Floats) -> int:
        """Draws from `logits`, (vocabulary,), which are left unchanged, and counts the token as said."""
        token = self._choose(self._adjusted(_as_logits(logits)))
        self._recent.append(token)
        return token

    def _choose(self, logits: Floats) -> int:
        sampling = self.sampling
        top_k, top_p = min(int(sampling.top_k), logits.size), np.float32(sampling.top_p)
        if top_k == 0 and top_p >= 1:  # nothing sorts, so positions are token ids
            return self._draw(logits, _largest(logits))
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

    def _adjusted(self, logits: Floats) -> Floats:
        if not self._recent and not self._suppressed:
            return logits
        counts = Counter(self._recent)
        checked_id(max([*counts, *self._suppressed]), logits.size)
        logits = logits.copy()
        logits[self._suppressed] = -np.inf
        tokens = np.fromiter(counts, np.intp)
        repeat = np.float32(self.sampling.repeat_penalty)
        seen = logits[tokens]
        with np.errstate(over="ignore", invalid="ignore"):
            cost = np.fromiter(counts.values(), np.float32) * np.float32(self.sampling.frequency_penalty)
            cost += np.float32(self.sampling.presence_penalty)
            logits[tokens] = np.where(seen <= 0, seen * repeat, seen / repeat) - cost
        return logits

    def _draw(self, values: Floats, largest: np.float32) -> int:
        # std::uniform_real_distribution<double> takes two words, the low one first.
        low, high = self._generator.random_raw(2).tolist()
        uniform = (low + high * 2.0**32) / 2.0**64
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
    _check_range("the number of alternatives", top, 0, _INT32_MAX)
    largest = _largest(logits)
    log_total = float(largest) + math.log(np.exp(logits - largest).sum(dtype=np.float64))
    best: list[int] = []
    if top:
        ids = contenders(logits, int(top))
        best = ids[np.argsort(-logits[ids], kind="stable")[:top]].tolist()
    alternatives = tuple((other, float(logits[other]) - log_total) for other in best)
    return LogProbabilities(token, float(logits[token]) - log_total, alternatives)
