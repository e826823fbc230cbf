"""What a reply cost, and exactly what made it."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from bankml.gguf import ModelFile
from bankml.version import __version__


@dataclass(frozen=True)
class Usage:
    """`cached_tokens` are those of `prompt_tokens` that were not computed again."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    prompt_seconds: float
    decode_seconds: float

    @property
    def tokens_per_second(self) -> float | None:
        """Of decoding. The first token comes with the prompt, so a reply of one token has no rate."""
        return (self.completion_tokens - 1) / self.decode_seconds if self.completion_tokens > 1 else None


@dataclass(frozen=True)
class Receipt:
    """Unsigned. `kernels` lists, for each format and op, the kernels that ran."""

    version: str
    model_sha256: str
    kernels: dict[str, list[str]]
    usage: Usage
    request_sha256: str
    answer_sha256: str


@dataclass(frozen=True)
class Provenance:
    file: ModelFile
    kernels: dict[str, list[str]]
    request: dict[str, Any]  # the prompt's ids and the settings

    def receipt(self, answer: str, usage: Usage) -> Receipt:
        request = json.dumps(self.request, sort_keys=True, separators=(",", ":"), default=float)
        digests = (hashlib.sha256(text.encode()).hexdigest() for text in (request, answer))
        return Receipt(__version__, self.file.sha256(), self.kernels, usage, *digests)
