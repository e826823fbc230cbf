"""What a chat remembers between turns."""

from collections.abc import Mapping
from typing import Any, Protocol

from bankml.engine.engine import Engine
from bankml.engine.generation import Reply
from bankml.text.turns import Message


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
        self._turns += {"role": "user", "content": text}, reply.message

    def clear(self) -> None:
        self._turns.clear()
