"""What a chat remembers between turns."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any, Protocol

from bankml.engine.engine import Engine
from bankml.engine.generation import Reply
from bankml.errors import BankmlError

Message = dict[str, str]


class Conversation(Protocol):
    def prompt(self, engine: Engine, text: str, options: Mapping[str, Any]) -> list[Message]:
        """The messages to send for this question."""

    def add(self, text: str, reply: Reply) -> None:
        """Keeps the question that was last prompted for, with its reply."""

    def clear(self) -> None: ...


class InMemory:
    def __init__(self, system: str | None) -> None:
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[Message] = []

    def prompt(self, engine: Engine, text: str, options: Mapping[str, Any]) -> list[Message]:
        return [*self._opening, *self._turns, {"role": "user", "content": text}]

    def add(self, text: str, reply: Reply) -> None:
        self._turns += {"role": "user", "content": text}, {"role": "assistant", "content": reply.text}

    def clear(self) -> None:
        self._turns.clear()


def conversation_of(system: str | None, persona: Any) -> Conversation:
    """Personas are an extra, which is imported only when one is given."""
    if persona is None:
        return InMemory(system)
    if system:
        raise BankmlError("a persona has its own system prompt, so give one or the other")
    return import_module("bankml.persona.persona").window_of(persona)
