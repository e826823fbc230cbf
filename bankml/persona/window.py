"""The part of a persona's history that a model is told."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from bankml.engine import Engine, Reply
from bankml.engine.conversation import messages_of
from bankml.errors import BankmlError
from bankml.text.checks import checked_text, is_integer
from bankml.text.turns import Message

if TYPE_CHECKING:
    from bankml.persona.persona import Persona

MAX_EXCHANGES = 1024  # however short: a chat template may take only so many steps


class Window:
    """A `Conversation`. Its start stays put until the prompt is full, and then jumps to leave it half empty.

    Dropping one exchange each turn would change the prompt's start every time, and so waste its cache.
    """

    def __init__(self, persona: "Persona") -> None:
        self._persona = persona
        with persona._open(writing=True):  # a folder that could not take the reply is refused before it
            pass
        self._first = next((last.context[0] for last in persona._exchanges(slice(-1, None))), 0)
        self._context = self._first, self._first

    def prompt(self, engine: Engine, text: str, options: Mapping[str, Any]) -> list[Message]:
        if options.get("tools"):
            raise BankmlError("a persona's history holds plain exchanges, so its chats take no tools")
        system = self._persona.card.system_prompt
        recent = self._persona._exchanges(slice(self._first, None))
        end = self._first + len(recent)

        def messages() -> list[Message]:
            earlier = (said for each in recent for said in (each.user, each.assistant))
            return messages_of(system, *earlier, checked_text(text))

        def fits(share: float) -> bool:
            return (
                len(recent) <= share * MAX_EXCHANGES
                and engine.prompt_tokens(messages(), options) <= share * room
            )

        asked: Any = options.get("max_tokens")
        reserved = min(asked, engine.context // 2) if is_integer(asked) else engine.context // 4
        room = engine.context - reserved
        if not fits(1):
            while recent and not fits(0.5):
                del recent[: -(-len(recent) // 4)]
        self._context = end - len(recent), end
        return messages()

    def add(self, text: str, reply: Reply) -> None:
        self._persona._record(text, reply, self._context)
        self._first = self._context[0]  # only now: a question that was too long must not empty the window

    def clear(self) -> None:
        """The history keeps everything."""
        self._first = self._persona.manifest.exchanges
