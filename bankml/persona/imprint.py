"""The score stage: mindXtrain's lexical measure of how far answers moved towards a persona's voice."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from bankml.engine import Engine
from bankml.engine.conversation import messages_of
from bankml.errors import BankmlError
from bankml.persona.persona import Described, Persona, card_from
from bankml.persona.tables import cells_of, records_in
from bankml.text.checks import checked_text

_WORD = re.compile(r"[a-z0-9']+")
_COLUMNS = ("inquiry", "question", "prompt"), ("before",), ("after",)
_PROBING = {"max_tokens": 48, "temperature": 0, "repeat_penalty": 1.3}
_DIGITS = 4


@dataclass(frozen=True)
class Imprint:
    """The fields of mindXtrain's report. `method` is "none" if there was no voice or no answer to compare."""

    inquiries: list[str]
    before: list[str]
    after: list[str]
    before_voice: float
    after_voice: float
    imprint_delta: float
    shift: float
    method: str
    imprinted: bool

    def __str__(self) -> str:
        if self.method == "none":
            return f"There are no voice examples, or no answers, to compare; the shift is {self.shift:.4f}."
        return (
            f"Voice {self.before_voice:.4f} before and {self.after_voice:.4f} after: a delta of "
            f"{self.imprint_delta:+.4f} and a shift of {self.shift:.4f}, "
            f"so {'not ' * (not self.imprinted)}imprinted."
        )


def score(
    persona: Described | Persona, before: Sequence[str], after: Sequence[str], inquiries: Sequence[str] = ()
) -> Imprint:
    """`before` and `after` are the answers to the same inquiries, in the same order."""
    before = _texts(before, "before")
    after = _texts(after, "after")
    inquiries = _texts(inquiries, "inquiries")
    voice, old, new = (
        [set(_WORD.findall(t.lower())) for t in texts] for texts in (card_from(persona).voice, before, after)
    )
    old_voice, new_voice = (
        _mean([max(_overlap(answer, example) for example in voice) for answer in answers if voice])
        for answers in (old, new)
    )
    shift = _mean([1 - _overlap(*pair) for pair in zip(old, new, strict=False)])
    return Imprint(
        inquiries,
        before,
        after,
        before_voice=round(old_voice, _DIGITS),
        after_voice=round(new_voice, _DIGITS),
        imprint_delta=round(new_voice - old_voice, _DIGITS),
        shift=round(shift, _DIGITS),
        method="lexical" if voice and (old or new) else "none",
        imprinted=new_voice > old_voice and shift > 0,
    )


def score_file(persona: Described | Persona, answers: str | os.PathLike[str]) -> Imprint:
    """Of a JSONL or CSV file with the columns inquiry, before and after."""
    rows = []
    for where, record in records_in(answers, _COLUMNS):
        rows.append(cells_of(where, record, _COLUMNS, blank=True))
        if not "".join(rows[-1][1:]).strip():  # a footer, say, which would count as a complete shift
            raise BankmlError(f"{where} has no answer, before or after")
    if not rows:
        raise BankmlError(f"{answers} holds no answers")
    inquiries, before, after = zip(*rows, strict=True)
    return score(persona, before, after, inquiries)


def probe(
    persona: Described | Persona, before: Engine, after: Engine, inquiries: Sequence[str] | None = None
) -> Imprint:
    """Puts each inquiry to both engines, greedily and under the persona's system prompt."""
    card = card_from(persona)
    if not (isinstance(before, Engine) and isinstance(after, Engine)):
        raise BankmlError("probing takes two engines, from bankml.load")
    usual = (
        "Who are you?",
        "What do you do?",
        f"Describe {card.name} in one sentence.",
        "What matters most to you?",
        "Say hello.",
    )
    asked = _texts(usual if inquiries is None else inquiries, "inquiries")

    def answer(engine: Engine, inquiry: str) -> str:
        engine.reset()  # a cached prompt would be batched differently, and could tip a close choice
        messages = messages_of(card.system_prompt, inquiry)
        return engine.chat(messages, repeat_last_n=engine.context, **_PROBING).text.strip()

    old, new = ([answer(engine, inquiry) for inquiry in asked] for engine in (before, after))
    return score(persona, old, new, asked)


def _texts(values: Sequence[str], name: str) -> list[str]:
    if isinstance(values, str):
        raise BankmlError(f"{name} is a list of texts, and not one text")
    return [checked_text(value, f"each of {name}") for value in values]


def _overlap(ours: set[str], theirs: set[str]) -> float:
    return len(ours & theirs) / max(1, len(ours | theirs))


def _mean(values: list[float]) -> float:
    return sum(values) / max(1, len(values))
