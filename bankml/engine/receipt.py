"""What a reply cost, and exactly what made it."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError

from bankml.errors import BankmlError
from bankml.gguf import ModelFile, open_model
from bankml.hub.sources import resolve_source
from bankml.parsing import first_problem
from bankml.text.checks import checked_text
from bankml.text.messages import checked_messages, checked_tools, thought_of, without_empty
from bankml.version import __version__


@dataclass(frozen=True)
class Usage:
    """`cached_tokens` are those of `prompt_tokens` that were not computed again.

    The times are None if a kernel that ran is known to give wrong answers.
    """

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    prompt_seconds: float | None
    decode_seconds: float | None

    @property
    def tokens_per_second(self) -> float | None:
        """Of decoding. The first token comes with the prompt, so a reply of one token has no rate."""
        return (self.completion_tokens - 1) / self.decode_seconds if self.decode_seconds else None


@dataclass(frozen=True)
class Receipt:
    """Unsigned. `kernels` lists those that ran, by format and op. `settings` has the seed that was used."""

    version: str
    model_sha256: str
    kernels: dict[str, list[str]]
    usage: Usage
    settings: dict[str, Any]
    request_sha256: str
    answer_sha256: str


@dataclass(frozen=True)
class Provenance:
    file: ModelFile
    kernels: dict[str, list[str]]
    request: Any  # as `plain_request` gives it
    settings: dict[str, Any]
    is_wrong: bool  # one of the kernels is

    def receipt(self, answer: str, usage: Usage, seed: int) -> Receipt:
        settings = json.loads(_canonical(self.settings | {"seed": seed}))
        digests = _request_sha256(self.request, settings), answer_sha256(answer)
        return Receipt(__version__, self.file.sha256(), self.kernels, usage, settings, *digests)


def plain_request(request: Any, tools: Any = None) -> Any:
    """A copy of text, ids or messages, without the empty fields that clients add or drop."""
    if isinstance(request, str):
        return checked_text(request)
    if isinstance(request, list | tuple) and request and isinstance(request[0], int):
        return list(request)
    messages = [without_empty(each) for each in checked_messages(request)]
    return {"messages": messages, "tools": checked_tools(tools)}


def answer_sha256(answer: str | Mapping[str, Any]) -> str:
    """Of the text. A message with thinking or tool calls is hashed as the JSON of those three parts."""
    if not isinstance(answer, str):
        (message,) = checked_messages(
            [{"role": "assistant", **answer, "content": answer.get("content") or ""}]
        )
        functions = (call.get("function", call) for call in message.get("tool_calls", ()))
        calls = [[function["name"], function["arguments"]] for function in functions]
        text, thinking = message["content"], thought_of(message)
        answer = _canonical([text, thinking, calls]) if calls or thinking else text
    return hashlib.sha256(checked_text(answer, "the answer").encode()).hexdigest()


def verify_receipt(
    receipt: Receipt | Mapping[str, Any],
    request: Any,
    answer: str | Mapping[str, Any],
    *,
    tools: Any = None,
    model: str | os.PathLike[str] | None = None,
) -> bool:
    """True if the receipt is of this request, answer and model. Otherwise it raises, and names what differs.

    `request` is the messages, or a completion's prompt. `answer` is the reply's text, or its message.
    """
    try:
        receipt = TypeAdapter(Receipt).validate_python(receipt)
    except ValidationError as error:
        raise BankmlError(f"this is not a receipt: {first_problem(error)}") from error
    assert isinstance(receipt, Receipt)
    if not isinstance(answer, str | Mapping):
        raise BankmlError(f"the answer is text or a message as a dict, not {type(answer).__name__}")
    asked = _request_sha256(plain_request(request, tools), receipt.settings)
    matches = {
        "the request or its settings": asked == receipt.request_sha256,
        "the answer": answer_sha256(answer) == receipt.answer_sha256,
        "the model": model is None or open_model(resolve_source(model)).sha256() == receipt.model_sha256,
    }
    if wrong := [part for part, same in matches.items() if not same]:
        raise BankmlError(f"the receipt does not match {', nor '.join(wrong)}")
    return True


def _request_sha256(request: Any, settings: dict[str, Any]) -> str:
    return hashlib.sha256(_canonical([request, settings]).encode()).hexdigest()


def _canonical(value: Any) -> str:
    text = json.dumps(value, default=lambda number: number.item())  # NumPy's; and keys as text
    return json.dumps(json.loads(text, parse_float=_number), sort_keys=True, separators=(",", ":"))


def _number(text: str) -> int | float:
    """1.0 is written 1, as it is once a receipt has been through JavaScript or canonical JSON."""
    return int(value) if (value := float(text)).is_integer() and abs(value) < 2**53 else value
