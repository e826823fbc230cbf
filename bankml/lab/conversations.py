"""The conversation of a chat, in a panel or a terminal."""

from typing import Any

from bankml.engine.conversation import Conversation, InMemory
from bankml.errors import BankmlError


def conversation_of(system: str | None, persona: Any) -> Conversation:
    if persona is None:
        return InMemory(system)
    if system:
        raise BankmlError("a persona has its own system prompt, so give one or the other")
    from bankml.persona.persona import opened  # an extra
    from bankml.persona.window import Window

    return Window(opened(persona))
