"""Checks a conversation and reduces it to the plain data that chat templates expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from bankml.errors import BankmlError, errors_as
from bankml.text.checks import checked_text

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")
MAX_NESTING = 64
MAX_VALUES = 1_000_000


def plain_data(value: Any, what: str) -> Any:
    """A copy made of JSON's types only, so that a template can reach no other object."""
    values_seen = 0

    def copy(item: Any, depth: int) -> Any:
        nonlocal values_seen
        values_seen += 1
        if depth > MAX_NESTING:
            raise BankmlError(f"{what} is nested more than {MAX_NESTING} levels deep")
        if values_seen > MAX_VALUES:
            raise BankmlError(f"{what} holds more than {MAX_VALUES:,} values")
        if isinstance(item, str):
            return str.__str__(checked_text(item, f"a string in {what}"))
        if isinstance(item, Mapping):
            if not all(isinstance(key, str | int) for key in item):
                raise BankmlError(f"{what} has a dict key that is not a str")
            return {copy(key, depth + 1): copy(entry, depth + 1) for key, entry in item.items()}
        if isinstance(item, list | tuple):
            return [copy(entry, depth + 1) for entry in item]
        if item is None or type(item) in (bool, int, float):
            return item
        raise BankmlError(f"{what} may hold only JSON data, not {type(item).__name__}")

    return copy(value, 0)


def checked_messages(messages: Any) -> list[dict[str, Any]]:
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence) or not messages:
        raise BankmlError('messages must be a non-empty list, such as [{"role": "user", "content": "Hi"}]')
    listed = plain_data(list(messages), "messages")
    return [_message(message, f"messages[{index}]") for index, message in enumerate(listed)]


def checked_tools(tools: Any) -> list[dict[str, Any]] | None:
    """None for no tools, since some templates would announce an empty list."""
    listed = plain_data([] if tools is None else tools, "tools")
    if not isinstance(listed, list) or not all(isinstance(tool, dict) for tool in listed):
        raise BankmlError("tools must be a list of dicts, each the JSON schema of one tool")
    return listed or None


def thought_of(message: Mapping[str, Any]) -> str:
    """Under llama-server's name for it, Ollama's, or the one on Ollama's OpenAI routes."""
    thoughts = (message.get(key) for key in ("reasoning_content", "thinking", "reasoning"))
    return next((thought for thought in thoughts if thought and isinstance(thought, str)), "")


def without_empty(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


def _message(message: Any, where: str) -> dict[str, Any]:
    if not isinstance(message, dict):
        raise BankmlError(f"{where} must be a dict with a role and content, not {type(message).__name__}")
    if message.get("role") not in ROLES:
        raise BankmlError(f"{where} has role {message.get('role')!r}; use one of: {', '.join(ROLES)}")
    # Clients send an empty or null tool_calls, and templates test only for the key.
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list):
            raise BankmlError(f"{where}.tool_calls must be a list")
        message["tool_calls"] = [_tool_call(call, f"{where}.tool_calls[{n}]") for n, call in enumerate(calls)]
    may_be_null = "content" in message and message["role"] in ("assistant", "tool")
    if message.get("content") is None and not (calls or thought_of(message) or may_be_null):
        raise BankmlError(f"{where} has no content")
    return message | {"content": _content(message.get("content"), f"{where}.content")}


def _content(content: Any, where: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise BankmlError(f"{where} must be a str or a list of text parts, not {type(content).__name__}")
    for part in content:
        if not isinstance(part, dict) or part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise BankmlError(f'{where} may hold only text parts, such as {{"type": "text", "text": "Hi"}}')
    return "\n".join(part["text"] for part in content)


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BankmlError(f"{where} must name a function")
    arguments = function.get("arguments", {})
    if isinstance(arguments, str):  # OpenAI's form; templates expect the object
        with errors_as(f"the arguments of {where} are not valid JSON", ValueError, RecursionError):
            arguments = plain_data(json.loads(arguments or "{}"), f"the arguments of {where}")
    function["arguments"] = arguments
    return call
