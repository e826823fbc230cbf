"""Who a persona is. Its JSON is read with mindXtrain's keys, in mindXtrain's order."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bankml.errors import BankmlError
from bankml.text.checks import checked_text

MAX_CARD_BYTES = 16 << 20
_NAME_KEYS = "name", "persona", "id", "title"
_SYSTEM_KEYS = "system_prompt", "system", "description", "bio", "summary", "prompt"
_VOICE_KEYS = "voice_examples", "examples", "utterances", "samples", "voice"


@dataclass(frozen=True)
class Card:
    name: str
    system_prompt: str
    voice: tuple[str, ...]


def card_of(described: Mapping[str, Any], system: str = "") -> Card:
    """`system`, unless it is blank, takes the place of the one in `described`."""
    card = _read(described, system)
    # mindXtrain would skip such a key without a word, so taking it or leaving it would both surprise.
    for key, value in described.items():
        plain = str(key).strip().lower()
        if plain not in described and _read({**described, plain: value}, system) != card:
            raise BankmlError(f"a persona's keys are in lower case; write {key!r} as {plain!r}")
    for text in card.name, card.system_prompt, *card.voice:
        checked_text(text, "the persona")
    return card


def _read(described: Mapping[str, Any], system: str) -> Card:
    def first(keys: tuple[str, ...]) -> str:
        return str(next(filter(None, map(described.get, keys)), ""))

    name, voice = first(_NAME_KEYS) or "actor", list[str]()
    for value in map(described.get, _VOICE_KEYS):
        examples = value if isinstance(value, list | tuple) else [value] * isinstance(value, str)
        voice += (str(example) for example in examples if isinstance(example, str | int | float))
    stand_in = f"You are {name}. Stay in character and answer in your own voice."
    return Card(name, system.strip() or first(_SYSTEM_KEYS).strip() or stand_in, tuple(voice))
