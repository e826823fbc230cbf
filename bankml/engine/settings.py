"""A reply's settings: the request's, then the file's, then llama.cpp's defaults."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np

from bankml.errors import BankmlError, errors_as
from bankml.text.checks import checked_count, checked_id, checked_text, is_integer
from bankml.text.file_sampling import file_sampling
from bankml.text.messages import without_empty
from bankml.text.sampling_settings import FLOAT32_MAX, RARE_SETTINGS, SETTING_NAMES, Sampling
from bankml.text.stream import checked_stops
from bankml.text.tokenizer import Tokenizer

MAX_BIAS_CHARACTERS = 100_000
Biases = tuple[tuple[int | str, float], ...]


@dataclass(frozen=True)
class Settings:
    """`logprobs` is None for none, or how many alternatives to give beside each token's own."""

    sampling: Sampling
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logit_bias: Biases = ()
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        for name in "max_tokens", "logprobs", "prompt_logprobs":
            if (value := getattr(self, name)) is not None:
                checked_count(name, value, 0)
        if not isinstance(self.ignore_eos, bool):
            raise BankmlError(f"ignore_eos must be True or False, not {self.ignore_eos!r}")

    def bias(self, tokenizer: Tokenizer) -> np.ndarray | None:
        """What to add to the logits, (vocabulary,), if anything."""
        banned = list(tokenizer.end_of_generation) if self.ignore_eos else []
        if not self.logit_bias and not banned:
            return None
        bias = np.zeros(tokenizer.size, np.float32)
        with errors_as("logit_bias", BankmlError):
            for key, amount in self.logit_bias:
                ids = tokenizer.encode(key) if isinstance(key, str) else [checked_id(key, tokenizer.size)]
                np.add.at(bias, ids, amount)
        bias[np.array(banned, np.intp)] = -np.inf
        return bias

    def recorded(self) -> dict[str, Any]:
        """For a receipt. The rarer ones are there only when they are used. JSON has no infinity."""
        used = {
            name: value
            for name, value in asdict(self.sampling).items()
            if name not in RARE_SETTINGS or value != getattr(Sampling, name)
        }
        biases = [[key, False if amount == -math.inf else amount] for key, amount in self.logit_bias]
        used |= {"max_tokens": self.max_tokens, "stop": self.stop}
        return used | without_empty({"logit_bias": biases, "ignore_eos": self.ignore_eos})


def settings_of(options: Mapping[str, Any], metadata: Mapping[str, Any] | None = None) -> Settings:
    """An option that is None is not given. `metadata` is the model's header."""
    own = [setting.name for setting in fields(Settings)[1:]]
    if unknown := [name for name in options if name not in own + SETTING_NAMES]:
        raise BankmlError(f"unknown option {unknown[0]!r}; the options are {', '.join(own + SETTING_NAMES)}")
    given = {name: value for name, value in options.items() if value is not None}
    asked = {name: given.pop(name) for name in SETTING_NAMES if name in given}
    given |= {"stop": checked_stops(given.get("stop")), "logit_bias": _biases(given.get("logit_bias", ()))}
    return Settings(Sampling(**file_sampling(metadata or {}, but=asked), **asked), **given)


def _biases(given: Any) -> Biases:
    """From a dict or from pairs. A key is a token id, or text for each of its tokens. False bans them."""
    pairs = list(given.items()) if isinstance(given, Mapping) else given
    wrong = BankmlError("logit_bias must map token ids or text to a finite number, or to False for never")
    if not isinstance(pairs, list | tuple):
        raise wrong
    biases: list[tuple[int | str, float]] = []
    for pair in pairs:
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise wrong
        key, amount = pair[0], -math.inf if pair[1] is False else pair[1]
        is_number = is_integer(amount) or isinstance(amount, float | np.floating)
        if not is_number or not (abs(amount) <= FLOAT32_MAX or amount == -math.inf):
            raise wrong
        biases.append((int(key) if is_integer(key) else checked_text(key, "a logit_bias key"), float(amount)))
    if sum(len(key) for key, _ in biases if isinstance(key, str)) > MAX_BIAS_CHARACTERS:
        raise BankmlError(f"logit_bias has more than the limit of {MAX_BIAS_CHARACTERS:,} characters of text")
    return tuple(biases)
