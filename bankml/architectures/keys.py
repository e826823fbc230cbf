"""Checked reads of an architecture's header keys. Each refusal names the key."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from bankml.errors import BankmlError


class Keys:
    """Names follow `prefix`. `tensors` names the file's tensors, where one's presence is a setting."""

    def __init__(self, prefix: str, metadata: Mapping[str, Any], tensors: Collection[str] = ()) -> None:
        self._prefix, self._metadata, self.tensors = f"{prefix}.", metadata, tensors

    def get(self, name: str) -> Any:
        return self._metadata.get(self._prefix + name)

    def take(self, name: str, default: Any = None) -> Any:
        """Of a value for each layer, llama.cpp sizes every layer by the first."""
        value = self._metadata.get(self._prefix + name, default)
        if value is None or value == []:
            raise self.refusal(name, "is missing")
        return value[0] if isinstance(value, list) else value

    def per_layer(self, name: str, layers: int, default: int | None = None) -> list[int]:
        value = self.get(name)
        values = value[:layers] if isinstance(value, list) else [self.take(name, default)] * layers
        if len(values) < layers or not all(isinstance(each, int) and each >= 0 for each in values):
            raise self.refusal(name, f"must give a whole number for each of the {layers} layers")
        return values

    def flagged_layers(self, name: str, layers: int) -> frozenset[int]:
        return frozenset(layer for layer, flag in enumerate(self.per_layer(name, layers)) if flag)

    def count(self, name: str, default: int | None = None, least: int = 1) -> int:
        value = self.take(name, default)
        if type(value) is not int or value < least:
            wanted = "a positive integer" if least == 1 else f"an integer from {least}"
            raise self.refusal(name, f"must be {wanted}, not {value!r}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.take(name, default)
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise self.refusal(name, f"must be a finite number that is not negative, not {value!r}")
        return float(value)

    def refusal(self, name: str, reason: str) -> BankmlError:
        return BankmlError(f"cannot run this model: the header key {self._prefix + name!r} {reason}")
