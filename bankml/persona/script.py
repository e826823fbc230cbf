"""The author stage: a persona and exchanges become the chat JSONL that mindXtrain trains on."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bankml import outputs
from bankml.engine.conversation import messages_of
from bankml.errors import BankmlError
from bankml.outputs import Kind, Output, text_in
from bankml.persona.card import Card
from bankml.persona.persona import Described, Persona, card_from, files_of, opened
from bankml.persona.records import Exchange
from bankml.persona.tables import cells_of, records_in
from bankml.text.checks import checked_text

_COLUMNS = (
    ("user", "prompt", "question", "input", "human"),
    ("assistant", "response", "answer", "completion", "output", "reply"),
)
_VOICE = "Say something as "
_TEXT = r'"(?:[^"\\]|\\.)*+"'
_ROW = re.compile(
    rf'{{"messages": \[{{"role": "system", "content": ({_TEXT})}}, {{"role": "user", "content": ({_TEXT})}}, '
    rf'{{"role": "assistant", "content": {_TEXT}}}\]}}'
)
# mindXtrain's epochs and gradient accumulation, for scripts of up to so many rows.
_SCHEDULE = {8: (24, 1), 32: (16, 1), 128: (8, 1), 512: (4, 2), float("inf"): (2, 4)}


@dataclass(frozen=True)
class Script:
    """`epochs`, `grad_accum` and `per_device` are what mindXtrain suggests for this many rows."""

    jsonl: bytes = field(repr=False)
    rows: int
    epochs: int
    grad_accum: int
    per_device: int = 1


def author(
    persona: Described | Persona,
    exchanges: str | os.PathLike[str] | Iterable[Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    voice: bool = True,
) -> Script:
    """`exchanges` is a JSONL or CSV file, or pairs of texts; by default, the persona's history.

    With `voice`, each voice example becomes a row too. The script is written to `out`, if that is given.
    """
    card = card_from(persona)
    inputs = [*files_of(persona), exchanges if isinstance(exchanges, str | os.PathLike) else None]
    if exchanges is None:
        in_a_file = isinstance(persona, str | os.PathLike) and not Path(persona).expanduser().is_dir()
        exchanges = () if in_a_file or isinstance(persona, Mapping) else opened(persona).history
    pairs = [*_pairs(exchanges), *((f"{_VOICE}{card.name}.", said) for said in card.voice if voice)]
    rows = (messages_of(card.system_prompt, *pair) for pair in pairs)
    jsonl = "".join(json.dumps({"messages": row}, ensure_ascii=False) + "\n" for row in rows).encode()
    if out is not None:
        kind = Kind("training script", lambda path: _is_script(path, card))
        outputs.write({Output(Path(out).expanduser(), kind): jsonl}, inputs)
    return Script(jsonl, len(pairs), *next(plan for most, plan in _SCHEDULE.items() if len(pairs) <= most))


def _is_script(path: Path, card: Card) -> bool:
    """Others' training data has this form too, but neither this system prompt nor a last row for voice."""
    prompts, voiced = set(), []
    for line in text_in(path).removesuffix("\n").split("\n"):
        if not (row := _ROW.fullmatch(line)):
            return False
        prompts.add(json.loads(row[1]))
        voiced.append(json.loads(row[2]).startswith(_VOICE))
    # Voice examples come last, so a row after them is someone's own.
    return len(prompts) == 1 and voiced[-1] if any(voiced) else prompts == {card.system_prompt}


def _pairs(exchanges: str | os.PathLike[str] | Iterable[Any]) -> Iterator[tuple[str, ...]]:
    if isinstance(exchanges, str | os.PathLike):
        found = [
            pair for where, record in records_in(exchanges, _COLUMNS) for pair in _in_record(where, record)
        ]
        if not found:
            raise BankmlError(f"{exchanges} holds no exchanges")
        yield from found
        return
    for number, each in enumerate(exchanges):
        if isinstance(each, Exchange):
            yield each.user, each.assistant
        elif isinstance(each, list | tuple) and len(each) == 2:
            yield tuple(checked_text(text, f"exchange {number}") for text in each)
        else:
            yield from _in_record(f"exchange {number}", each, blank=True)


def _in_record(where: str, record: Any, blank: bool = False) -> Iterator[tuple[str, ...]]:
    """A conversation gives a pair for each turn. Its system message makes way for the persona's."""
    fields = {str(key).lower(): value for key, value in record.items()} if isinstance(record, Mapping) else {}
    if not isinstance(messages := fields.get("messages"), list):
        yield cells_of(where, record, _COLUMNS, blank or "receipt" in fields)  # a model may say nothing
        return
    said = [cells_of(f"{where}: a message", message, [["role"], ["content"]], blank) for message in messages]
    turns = [(role.strip().lower(), text) for role, text in said if role.strip().lower() != "system"]
    if [role for role, _ in turns] != ["user", "assistant"] * max(1, len(turns) // 2):
        raise BankmlError(f"{where}: the messages must alternate from a user's to an assistant's")
    yield from ((asked, answer) for (_, asked), (_, answer) in zip(turns[::2], turns[1::2], strict=True))
