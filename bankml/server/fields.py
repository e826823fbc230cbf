"""A request's fields. Each is crossed off as it is read, and the rest are refused or reported."""

import re
from collections.abc import Mapping
from typing import Any

from bankml.server.errors import RefusalError
from bankml.text.file_sampling import NUMERIC_SETTINGS, stages_named, within_range

_KINDS = {str: "a string", bool: "true or false", int: "an integer", float: "a number"}
_KINDS |= {list: "an array", dict: "an object"}
_MOST_IGNORED = 100
Json = dict[str, Any]
Off = Mapping[str, tuple[Any, ...]]  # features that bankml lacks, and the values that turn each off


class Fields:
    def __init__(self, body: Mapping[str, Any], prefix: str = "") -> None:
        self._unread = {name: value for name, value in body.items() if value is not None}
        self._prefix = prefix

    def take(self, name: str, *kinds: type, default: Any = None) -> Any:
        value = self._unread.pop(name, None)
        if int in kinds and type(value) is float and value.is_integer():
            value = int(value)
        if value is not None and type(value) not in kinds and not (float in kinds and type(value) is int):
            raise self.refusal(name, f"must be {' or '.join(_KINDS[kind] for kind in kinds)}")
        return default if value is None else value

    def count(self, name: str, least: int, most: float = float("inf")) -> int | None:
        value = self.take(name, int)
        if value is not None and not least <= value <= most:
            raise self.refusal(
                name, f"must be at least {least}" if value < least else f"must be at most {most}"
            )
        return value

    def rivals(self, most: int) -> int | None:
        """From `logprobs` and `top_logprobs`, as the engine takes it."""
        wanted, count = self.take("logprobs", bool), self.count("top_logprobs", 0, most)
        if count and not wanted:
            raise self.refusal("top_logprobs", "needs logprobs to be true")
        return (count or 0) if wanted else None

    def sampling(self) -> dict[str, Any]:
        """Values out of range mean what they do to llama.cpp, which also cuts a seed to 32 bits."""
        given = {name: self.take(name, kind) for name, kind in NUMERIC_SETTINGS.items()}
        seed, stop = self.take("seed", int), self.take("stop", str, list)
        stages = self.take("samplers", str, list)
        return {name: within_range(name, value) for name, value in given.items() if value is not None} | {
            "samplers": None if stages is None else stages_named(stages),
            "dry_sequence_breakers": self.take("dry_sequence_breakers", list),
            "logit_bias": _bias_pairs(self.take("logit_bias", dict, list)),
            "ignore_eos": self.take("ignore_eos", bool),
            "seed": seed and seed % 2**32,
            "stop": [text for text in ([stop] if isinstance(stop, str) else stop or ()) if text != ""],
        }

    def rest(self, off: Off) -> list[str]:
        """Refuses a feature that is on. Any other field changes no answer of llama-server's or Ollama's."""
        for name, value in self._unread.items():
            if name in off and value not in off[name]:
                raise self.refusal(name, "is not implemented, and may change the answer")
        return [f"{self._prefix}{name:.100}" for name in self._unread if name not in off][:_MOST_IGNORED]

    def refusal(self, name: str, reason: str) -> RefusalError:
        field = f"{self._prefix}{name:.100}"
        return RefusalError(400, f"{field!r} {reason}", field=field)


def _bias_pairs(given: Any) -> Any:
    """An object's keys are all strings, so those that spell a number are token ids."""
    if not isinstance(given, dict):
        return given
    return [[int(key) if re.fullmatch("-?[0-9]{1,18}", key) else key, bias] for key, bias in given.items()]
