"""What a chat remembers between turns."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any, Protocol

from bankml.engine.engine import Engine
from bankml.engine.generation import Reply
from bankml.text.turns import Message


def messages_of(system: str | None, *texts: str) -> list[Message]:
    """The system prompt, if there is one, and then the user and the assistant in turn."""
    turns = [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


class Conversation(Protocol):
    def prompt(self, engine: Engine, text: str, options: Mapping[str, Any]) -> list[Message]:
        """The messages to send for this question."""

    def add(self, text: str, reply: Reply) -> None:
        """Keeps the question that was last prompted for, with its reply."""

    def clear(self) -> None: ...


class InMemory:
    def __init__(self, system: str | None) -> None:
        self._opening = messages_of(system)
        self._turns: list[Message] = []

    def prompt(self, engine: Engine, text: str, options: Mapping[str, Any]) -> list[Message]:
        return [*self._opening, *self._turns, {"role": "user", "content": text}]

    def add(self, text: str, reply: Reply) -> None:
        self._turns += {"role": "user", "content": text}, reply.message

    def clear(self) -> None:
        self._turns.clear()
