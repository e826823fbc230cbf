"""The conversation of a chat, in a panel or a terminal."""

from typing import Any

from bankml.engine import Reply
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


def usage_line(reply: Reply) -> str:
    usage, ending = reply.usage, "; cut off" * (reply.finish_reason == "length")
    rate = f" at {usage.tokens_per_second:.1f} tokens a second" if usage.tokens_per_second else ""
    took = "" if usage.prompt_seconds is None else f", {usage.prompt_seconds:.2f} s"
    prompt = f"prompt: {usage.prompt_tokens} tokens, {usage.cached_tokens} cached{took}"
    return f"{prompt}; reply: {usage.completion_tokens} tokens{rate}{ending}"
