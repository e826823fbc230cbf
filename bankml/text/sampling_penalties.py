"""Penalties for repeating a token, and DRY's for repeating a sequence."""

import math
from collections import Counter, deque
from collections.abc import Iterable

import numpy as np

from bankml.errors import BankmlError
from bankml.text.sampling_loops import Floats
from bankml.text.sampling_settings import Sampling
from bankml.text.tokenizer import Tokenizer

_BREAKER_BYTES, _BREAKER_TOKENS = 40, 20  # llama.cpp cuts a breaker to these
_LOG_FLOAT32_MAX = 88.7228391


def penalised(logits: Floats, recent: Iterable[int], sampling: Sampling) -> Floats:
    """Changes `logits`, (vocabulary,), in place."""
    counts = Counter(recent)
    tokens, repeat = np.fromiter(counts, np.intp), np.float32(sampling.repeat_penalty)
    seen = logits[tokens]
    with np.errstate(over="ignore", invalid="ignore"):
        cost = np.fromiter(counts.values(), np.float32) * np.float32(sampling.frequency_penalty)
        cost += np.float32(sampling.presence_penalty)
        logits[tokens] = np.where(seen <= 0, seen * repeat, seen / repeat) - cost
    return logits


class Dry:
    """A token that would extend a repeat of n tokens loses multiplier * base ** (n - allowed length)."""

    def __init__(self, sampling: Sampling, prompt: list[int], tokenizer: Tokenizer | None) -> None:
        self._breakers = {text.encode()[:_BREAKER_BYTES] for text in sampling.dry_sequence_breakers if text}
        if self._breakers and tokenizer is None:
            raise BankmlError("dry_sequence_breakers needs the Sampler to have a tokenizer")
        self._sampling, self._tokenizer = sampling, tokenizer
        self._tails: dict[int, list[list[int]]] = {}
        self.recent = deque(prompt, maxlen=int(sampling.dry_penalty_last_n))

    def costs(self) -> dict[int, float]:
        sampling, recent = self._sampling, list(self.recent)
        allowed, unbroken = sampling.dry_allowed_length, self._unbroken(recent)
        if len(recent) <= allowed or unbroken < allowed:
            return {}
        base = float(np.float32(sampling.dry_base))
        steepest = int(_LOG_FLOAT32_MAX / math.log(base)) if base > 1.000001 else 0
        history, ends, lengths = np.array(recent), np.arange(len(recent) - 1), dict[int, int]()
        # `ends` are the earlier places at which the last `length` tokens also ended.
        for length in range(min(unbroken, allowed + steepest) + 1):
            if length:
                ends = ends[ends >= length - 1]
                ends = ends[history[ends - length + 1] == history[-length]]
            if not ends.size:
                break
            if length >= allowed:
                lengths |= dict.fromkeys(np.unique(history[ends + 1]).tolist(), length)
        return {
            token: sampling.dry_multiplier * base ** (length - allowed)
            for token, length in lengths.items()
            if [] not in self._tails_of(token)
        }

    def _unbroken(self, recent: list[int]) -> int:
        """How many tokens follow the last breaker."""
        for at in reversed(range(len(recent))):
            tails = self._tails_of(recent[at])
            if ended := [len(tail) for tail in tails if recent[at + 1 : at + 1 + len(tail)] == tail]:
                return len(recent) - 1 - at - max(ended)
        return len(recent)

    def _tails_of(self, token: int) -> list[list[int]]:
        """For each breaker that can start in this token, the tokens that would complete it."""
        if self._tokenizer is not None and token not in self._tails:
            word, rests = self._tokenizer.token_bytes(token), list[bytes]()
            for breaker in self._breakers:
                cuts = [cut for cut in range(1, len(breaker)) if word.endswith(breaker[:cut])]
                rests += [b""] if breaker in word else [breaker[cut:] for cut in cuts]
            encode = self._tokenizer.encode
            self._tails[token] = [encode(rest.decode(errors="replace"))[:_BREAKER_TOKENS] for rest in rests]
        return self._tails.get(token, [])
