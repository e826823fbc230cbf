"""Seeded inputs for the training stages. expected.json has the digests of mindXtrain's answers to them."""

import hashlib
import json
from collections.abc import Iterator
from random import Random
from typing import Any

SCRIPTS, REPORTS = 120, 3000
_KEYS = (
    *("name", "persona", "id", "title", "system_prompt", "system", "description", "bio", "summary", "prompt"),
    *("voice_examples", "examples", "utterances", "samples", "voice", "age"),
)
_WORDS = (
    *("the", "The", "LAMP", "lamp's", "tide", "tides", "fog", "3", "42", "o'clock"),
    *("keep", "KEEP", "light", "sea-wall", "ship", "and", "of", "it's", "'", "a"),
)
_ODD = (
    *("naïve", "İstanbul", "\u212a", "灯台", "🌊", '"', "\\"),
    *("\n", "\r\n", "\t", "\0", "\x7f", "\u2028", "\xa0", "\u2019s"),
)
_ROW_COUNTS = 0, 1, 8, 9, 32, 33, 128, 129, 512, 513  # on either side of each step in the epochs


def script_cases() -> Iterator[tuple[dict[str, Any], list[tuple[str, str]], bool]]:
    """A persona's JSON, exchanges, and whether to add voice rows."""
    for seed in range(SCRIPTS):
        rng = Random(seed)
        described = {key: _value(rng) for key in rng.sample(_KEYS, rng.randrange(len(_KEYS)))}
        exchanges = [(_text(rng), _text(rng)) for _ in range(_ROW_COUNTS[seed % len(_ROW_COUNTS)])]
        yield described, exchanges, seed % 3 > 0


def imprint_cases() -> Iterator[tuple[list[str], list[str], list[str], list[str]]]:
    """Inquiries, answers before and after, and voice examples."""
    for seed in range(REPORTS):
        rng = Random(seed)
        inquiries = [_text(rng) for _ in range(rng.randrange(7))]
        voice, before = [_text(rng) for _ in range(rng.randrange(5))], [_text(rng) for _ in inquiries]
        after = [rng.choice([said, said.upper(), _text(rng), *voice[:1]]) for said in before]
        yield inquiries, before, after[: len(after) - (seed % 20 == 0)], voice


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]


def _text(rng: Random) -> str:
    return " ".join(rng.choice(_ODD if rng.random() < 0.15 else _WORDS) for _ in range(rng.randrange(9)))


def _value(rng: Random) -> Any:
    mixed = [_text(rng), 7, 2.5, 1e22, True, None, ["nested"], {"a": 1}, ""]
    return rng.choice([_text(rng), f" {_text(rng)}\n", "  ", 0, [], rng.choice(mixed), rng.sample(mixed, 4)])
