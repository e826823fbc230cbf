"""llama.cpp's sampler chain: penalties, top-k, top-p, min-p, temperature and the mt19937 draw.

Each stage rounds where llama.cpp does. The stages work on logit values alone, which sort the same
whatever the order of equal ones; only the drawn position is then turned into a token id.
"""

import math
import secrets
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from bankml.errors import BankmlError
from bankml.text.checks import checked_id, checked_ids, is_integer
from bankml.text.ties import token_at_rank

Floats = NDArray[np.float32]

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
        logits = self._adjusted(_as_logits(logits))
        first, values = _best_token(logits), logits
        with np.errstate(over="ignore"):
            sorted_count = 0  # how many llama.cpp last asked its partial sort for; ties depend on it
            if self.sampling.top_k > 0:
                sorted_count = min(int(self.sampling.top_k), logits.size)
                values = _largest(logits, sorted_count)
            if np.float32(self.sampling.top_p) < 1:
                values, sorted_count = _top_p(values, logits[first], self.sampling.top_p, sorted_count)
            floor = _min_p_floor(logits[first], np.float32(self.sampling.min_p))
            kept = np.flatnonzero(values >= floor)
            position = self._draw(values[kept])
        if sorted_count:
            token = token_at_rank(logits, values[position], position, sorted_count)
        else:
            token = int(kept[position])
        self._recent.append(token)
        return token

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

    def _draw(self, values: Floats) -> int:
        # std::uniform_real_distribution<double> takes two words, the low one first.
        low, high = self._generator.random_raw(2).tolist()
        uniform = (low + high * 2.0**32) / 2.0**64
        temperature = np.float32(self.sampling.temperature)
        best = int(values.argmax())
        if temperature == 0 or not np.isfinite(values[best] / temperature):
            return best
        running = np.cumsum(_weights(values / temperature, values[best] / temperature), dtype=np.float64)
        return int(np.searchsorted(running, running[-1] * uniform))


# These two are jitted to reach the C library's expf and logf. NumPy's own differ in the last bit.
@numba.njit("float32[::1](Array(float32, 1, 'C', readonly=True), float32)", cache=True)
def _weights(values: Floats, largest: np.float32) -> Floats:
    weights = np.empty(values.size, np.float32)
    for index in range(values.size):
        weights[index] = math.exp(values[index] - largest)
    return weights


@numba.njit("float32(float32, float32)", cache=True)
def _min_p_floor(largest: np.float32, min_p: np.float32) -> np.float32:
    return largest + np.log(min_p)


def _largest(values: Floats, count: int) -> Floats:
    """The `count` largest values, descending."""
    columns = 2048
    if count <= columns // 4 and values.size >= 4 * columns:
        # Each column holds a value as large as its maximum, so `count` values reach this bound.
        maxima = values[: values.size // columns * columns].reshape(-1, columns).max(axis=0)
        values = values[values >= np.partition(maxima, -count)[-count]]
    return np.sort(values)[: -count - 1 : -1].copy()


def _top_p(values: Floats, largest: np.float32, top_p: float, sorted_count: int) -> tuple[Floats, int]:
    """The shortest descending run of `values` that holds `top_p`, and how many were sorted to find it."""
    total = np.cumsum(_weights(values, largest))[-1]  # in order and in float32, which `sum` is not
    attempts = [sorted_count] if sorted_count else [256, values.size] if values.size > 1024 else [values.size]
    for count in attempts:
        best = values if sorted_count else _largest(values, count)
        last = int(np.searchsorted(np.cumsum(_weights(best, largest) / total), np.float32(top_p)))
        if last < count:
            break
    return best[: last + 1], count


def _as_logits(logits: Any) -> Floats:
    array = np.asarray(logits)
    if array.ndim != 1 or array.size == 0 or array.dtype.kind not in "fiu":
        raise BankmlError(f"logits must be one row of numbers, not {array.dtype} of shape {array.shape}")
    return np.ascontiguousarray(array, np.float32)


def _best_token(logits: Floats) -> int:
    token = int(logits.argmax())  # a NaN counts as the largest
    if not math.isfinite(logits[token]):
        raise BankmlError(f"the logits cannot be sampled: token {token} has {logits[token]}")
    return token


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
    largest = logits[_best_token(logits)]
    log_total = float(largest) + math.log(np.exp(logits - largest).sum(dtype=np.float64))
    best: list[int] = []
    if top:
        contenders = np.flatnonzero(logits >= _largest(logits, min(int(top), logits.size))[-1])
        best = contenders[np.argsort(-logits[contenders], kind="stable")[:top]].tolist()
    alternatives = tuple((other, float(logits[other]) - log_total) for other in best)
    return LogProbabilities(token, float(logits[token]) - log_total, alternatives)
