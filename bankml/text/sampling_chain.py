"""Any chain of llama.cpp's sampler stages, in any order, over a shrinking list of candidates.

`sampling` has a faster way through the usual chain. Here equal logits keep the order of their ids.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from bankml.errors import BankmlError
from bankml.text.sampling_loops import Floats, contenders
from bankml.text.sampling_penalties import Dry, penalised
from bankml.text.sampling_settings import Sampling
from bankml.text.tokenizer import Tokenizer

_MIROSTAT_FIT_TOKENS = 100
_ADAPTIVE_WIDTH, _ADAPTIVE_PEAK, _ADAPTIVE_SHARPNESS = 0.3, 5.0, 10.0


class Twister:
    """std::mt19937, and the distributions of GNU's C++ library."""

    def __init__(self, seed: int) -> None:
        self._generator = np.random.MT19937()
        # RandomState seeds as std::mt19937 does; MT19937(seed) would hash the seed first.
        self._generator.state = np.random.RandomState(seed).get_state(legacy=False)  # type: ignore[assignment]

    def single(self) -> float:
        return int(self._generator.random_raw()) / 2.0**32

    def double(self) -> float:
        """Takes two words, the low one first."""
        low, high = self._generator.random_raw(2).tolist()
        return float(low + high * 2.0**32) / 2.0**64

    def weighted(self, weights: Floats) -> int:
        running = np.cumsum(weights, dtype=np.float64)
        return int(np.searchsorted(running, running[-1] * self.double()))

    def discrete(self, weights: Floats) -> int:
        """std::discrete_distribution draws no number when there is no choice."""
        return self.weighted(weights) if weights.size > 1 else 0


@dataclass
class _Candidates:
    ids: np.ndarray
    logits: Floats
    is_sorted: bool = False

    def keep(self, which: np.ndarray | slice) -> None:
        self.ids, self.logits = self.ids[which], self.logits[which]

    def sort(self) -> None:
        if not self.is_sorted:
            self.keep(np.argsort(-self.logits, kind="stable"))
            self.is_sorted = True

    def probabilities(self) -> Floats:
        if not np.isfinite(largest := self.logits.max()):
            raise BankmlError(f"the logits cannot be sampled with these settings: their maximum is {largest}")
        weights = np.exp(self.logits - largest)
        return weights / _total(weights)

    def sorted_probabilities(self) -> Floats:
        self.sort()
        return self.probabilities()

    def apply_temperature(self, temperature: float) -> None:
        if np.isfinite(self.logits.max() / np.float32(temperature)):
            self.logits = self.logits / np.float32(temperature)
        else:  # 0, or so near it that the division overflows
            is_best = np.arange(self.ids.size) == self.logits.argmax()
            self.logits = np.where(is_best, self.logits, np.float32(-np.inf))


def _total(values: Floats) -> np.float32:
    """Added in order, as llama.cpp adds."""
    return np.cumsum(values, dtype=np.float32)[-1] if values.size else np.float32(0)


def _entropy(probabilities: Floats) -> np.float32:
    possible = probabilities[probabilities > 0]
    return -_total(possible * np.log(possible))


class Chain:
    """Each of `Sampling.samplers` is the method of that name."""

    def __init__(self, sampling: Sampling, seed: int, prompt: list[int], tokenizer: Tokenizer | None) -> None:
        self._sampling, self._least = sampling, max(1, int(sampling.min_keep))
        self._twister, self._xtc_twister = Twister(seed), Twister(seed)
        self._repeats = Dry(sampling, prompt, tokenizer) if sampling.dry_multiplier else None
        self._recent: Collection[int] = ()
        self._size = 0
        self._most_surprise = np.float32(2 * sampling.mirostat_tau)  # Mirostat's mu
        self._mean_probability = sampling.adaptive_target  # of the tokens drawn, with decay

    def sample(self, logits: Floats, recent: Collection[int]) -> int:
        """`recent` are the tokens that the penalties count."""
        self._recent, self._size = recent, logits.size
        sampling, left = self._sampling, _Candidates(np.arange(logits.size), logits.copy())
        with np.errstate(all="ignore"):
            if sampling.mirostat:
                drawn = self._mirostat(left)
            else:
                for stage in sampling.samplers:
                    if stage != "adaptive_p":  # which draws, so it is last wherever it is named
                        getattr(self, f"_{stage}")(left)
                is_adaptive = "adaptive_p" in sampling.samplers
                drawn = (
                    self._adaptive_p(left) if is_adaptive else self._twister.weighted(left.probabilities())
                )
        token = int(left.ids[drawn])
        if self._repeats:
            self._repeats.recent.append(token)
        return token

    def _penalties(self, left: _Candidates) -> None:
        if self._recent:
            every = np.zeros(self._size, np.float32)
            every[left.ids] = left.logits
            left.logits, left.is_sorted = penalised(every, self._recent, self._sampling)[left.ids], False

    def _dry(self, left: _Candidates) -> None:
        if self._repeats and (costs := self._repeats.costs()):
            every = np.zeros(max(self._size, max(costs) + 1), np.float32)
            every[list(costs)] = list(costs.values())
            left.logits, left.is_sorted = left.logits - every[left.ids], False

    def _top_n_sigma(self, left: _Candidates) -> None:
        if self._sampling.top_n_sigma > 0:
            spread = left.logits[left.logits > -np.inf].std()
            left.logits[left.logits < left.logits.max() - self._sampling.top_n_sigma * spread] = -np.inf

    def _top_k(self, left: _Candidates) -> None:
        if count := int(self._sampling.top_k):
            left.keep(contenders(left.logits, count))
            left.sort()
            left.keep(slice(count))

    def _typ_p(self, left: _Candidates) -> None:
        if self._sampling.typical_p < 1:
            shares = left.sorted_probabilities()
            order = np.argsort(np.abs(-np.log(shares) - _entropy(shares)), kind="stable")
            short = np.count_nonzero(np.cumsum(shares[order]) <= np.float32(self._sampling.typical_p))
            left.keep(order[: max(int(short) + 1, self._least)])
            left.is_sorted = False

    def _top_p(self, left: _Candidates) -> None:
        if self._sampling.top_p < 1:
            short = np.count_nonzero(
                np.cumsum(left.sorted_probabilities()) < np.float32(self._sampling.top_p)
            )
            left.keep(slice(max(int(short) + 1, self._least)))

    def _min_p(self, left: _Candidates) -> None:
        likely = np.flatnonzero(left.logits >= left.logits.max() + np.log(np.float32(self._sampling.min_p)))
        if likely.size >= self._least:
            left.keep(likely)
        else:
            left.sort()
            left.keep(slice(self._least))

    def _xtc(self, left: _Candidates) -> None:
        """Now and then, drops all but the least likely of the tokens that reach the threshold."""
        chance, threshold = self._sampling.xtc_probability, np.float32(self._sampling.xtc_threshold)
        if chance > 0 and threshold <= 0.5 and left.ids.size > 1 and self._xtc_twister.single() <= chance:
            dropped = max(0, int(np.count_nonzero(left.sorted_probabilities() >= threshold)) - 1)
            if left.ids.size - dropped >= self._least:
                left.keep(slice(dropped, None))

    def _temperature(self, left: _Candidates) -> None:
        temperature, spread = self._sampling.temperature, self._sampling.dynatemp_range
        if spread > 0 and left.ids.size > 1:
            coolest, hottest = max(0.0, temperature - spread), temperature + spread
            doubt = np.abs(_entropy(left.sorted_probabilities()) / np.log(left.ids.size))
            temperature = coolest + (hottest - coolest) * doubt**self._sampling.dynatemp_exponent
        left.apply_temperature(temperature)

    def _adaptive_p(self, left: _Candidates) -> int:
        """Favours the tokens whose probability is near the target, and steers the mean towards it."""
        target, decay = self._sampling.adaptive_target, self._sampling.adaptive_decay
        shares = left.probabilities()
        if target < 0:
            return self._twister.discrete(shares)
        away = np.abs(shares - min(max(2 * target - self._mean_probability, 0), 1)) / _ADAPTIVE_WIDTH
        favour = _ADAPTIVE_PEAK - _ADAPTIVE_SHARPNESS * away**2 / (1 + away)
        left.logits = np.where(left.logits > -np.inf, favour, left.logits)
        drawn = self._twister.discrete(left.probabilities())
        self._mean_probability = decay * self._mean_probability + (1 - decay) * float(shares[drawn])
        return drawn

    def _mirostat(self, left: _Candidates) -> int:
        """Cuts the tail so that the mean surprise of the tokens drawn, in bits, is `mirostat_tau`."""
        sampling = self._sampling
        left.apply_temperature(sampling.temperature)
        shares = left.sorted_probabilities()
        if sampling.mirostat == 2:
            count = float(np.count_nonzero(-np.log2(shares) <= self._most_surprise))
        else:  # fits Zipf's exponent to the likeliest
            best = shares[:_MIROSTAT_FIT_TOKENS]
            ranks = np.arange(1, best.size, dtype=np.float32)
            steps = np.log((ranks + 1) / ranks)
            exponent = _total(steps * np.log(best[:-1] / best[1:])) / _total(steps * steps)
            mass = (exponent - 1) * np.exp2(self._most_surprise) / (1 - self._size ** (1 - exponent))
            count = np.nan_to_num(mass ** (1 / exponent), nan=1)
        # Past 2**31, llama.cpp's count overflows, and on x86 it keeps one token where it should keep all.
        left.keep(slice(max(1, int(min(count, self._size)))))
        shares = left.probabilities()
        drawn = self._twister.discrete(shares)
        self._most_surprise -= sampling.mirostat_eta * (-np.log2(shares[drawn]) - sampling.mirostat_tau)
        return drawn
