"""A request's fields. Each is crossed off as it is read, so that none is ever ignored by accident."""

from collections.abc import Collection, Mapping
from typing import Any

from bankml.server.errors import RefusalError

MAX_RIVALS = 20  # of a token, with their log-probabilities; both APIs set this limit
_KINDS = {str: "a string", bool: "true or false", int: "an integer", float: "a number"}
_KINDS |= {list: "an array", dict: "an object"}
_NUMBERS = "temperature", "top_p", "min_p", "repeat_penalty", "frequency_penalty", "presence_penalty"
_WHOLE_CONTEXT = 2**31 - 1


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

    def rivals(self) -> int | None:
        """From `logprobs` and `top_logprobs`, as the engine takes it."""
        wanted, count = self.take("logprobs", bool), self.count("top_logprobs", 0, MAX_RIVALS)
        if count and not wanted:
            raise self.refusal("top_logprobs", "needs logprobs to be true")
        return (count or 0) if wanted else None

    def sampling(self) -> dict[str, Any]:
        """Negative counts mean what they do to llama.cpp, which also cuts a seed to 32 bits."""
        options = {name: self.take(name, float) for name in _NUMBERS}
        top_k, window, seed = (self.take(name, int) for name in ("top_k", "repeat_last_n", "seed"))
        stop = self.take("stop", str, list)
        return options | {
            "top_k": top_k and max(0, top_k),
            "repeat_last_n": _WHOLE_CONTEXT if window == -1 else window,
            "seed": seed and seed % 2**32,
            "stop": [text for text in ([stop] if isinstance(stop, str) else stop or ()) if text != ""],
        }

    def refuse_the_rest(self, harmless: Collection[str], off: Mapping[str, tuple[Any, ...]]) -> None:
        """`harmless` fields cannot change the answer. `off` gives the values that turn a feature off."""
        for name, value in self._unread.items():
            if name not in harmless and value not in off.get(name, ()):
                raise self.refusal(name, "is not implemented, and may change the answer")

    def refusal(self, name: str, reason: str) -> RefusalError:
        field = f"{self._prefix}{name:.100}"
        return RefusalError(400, f"{field!r} {reason}", field=field)
