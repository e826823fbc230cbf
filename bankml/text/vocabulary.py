"""A GGUF's tokens and their roles, after the corrections that llama.cpp makes as it loads them."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bankml.errors import BankmlError

# Values of tokenizer.ggml.token_type.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

# Converters often mistype these, so llama.cpp finds them by their text.
_END_TEXTS = (
    "<|eot_id|> <|eot|> <|im_end|> <|end|> <|return|> <|call|> <|flush|> <|calls|> <end_of_turn> "
    "<|endoftext|> </s> <|eom_id|> <EOT> _<EOT> [EOT] [EOS] <|end_of_text|> <end_of_utterance> <eos> "
    "<turn|> <|tool_response> <\uff5cend▁of▁sentence\uff5c> [e~[ <|ifm|im_end|>"
)
_INFILL_TEXTS = {
    "fim_pre prefix": "<|fim_prefix|> <fim-prefix> <fim_prefix> <\uff5cfim▁begin\uff5c> <PRE> ▁<PRE> "
    "<|code_prefix|> <|prefix|> <|plamo:fim_prefix|>",
    "fim_suf suffix": "<|fim_suffix|> <fim-suffix> <fim_suffix> <\uff5cfim▁hole\uff5c> <SUF> ▁<SUF> "
    "<|code_suffix|> <|suffix|> <|plamo:fim_suffix|>",
    "fim_mid middle": "<|fim_middle|> <fim-middle> <fim_middle> <\uff5cfim▁end\uff5c> <MID> ▁<MID> "
    "<|code_middle|> <|middle|> <|plamo:fim_middle|>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|> <|plamo:file_separator|>",
}
_ALWAYS_SHOWN = ("<|channel|>", "<|message|>", "<|start|>", "<|constrain|>")


@dataclass(frozen=True)
class Vocabulary:
    texts: list[str]
    types: list[int]
    ids: dict[str, int]
    bos: int | None
    eos: int | None
    end_of_generation: frozenset[int]
    shown_controls: frozenset[str]  # they frame a turn, yet llama.cpp treats them as user-defined


def setting(metadata: Mapping[str, Any], key: str, default: Any) -> Any:
    """`tokenizer.ggml.<key>`, which must have the type of its default."""
    value = metadata.get(f"tokenizer.ggml.{key}", default)
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) is not type(default):
        raise BankmlError(
            f"tokenizer.ggml.{key} must be of type {type(default).__name__}, not {type(value).__name__}"
        )
    return value


def array(metadata: Mapping[str, Any], key: str, *kinds: type, at_least: int = 0) -> list[Any]:
    """A copy of the list `tokenizer.ggml.<key>`, whose items must be of the given types."""
    name = f"tokenizer.ggml.{key}"
    if name not in metadata:
        raise BankmlError(f"the file has no {name}")
    value = metadata[name]
    items = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(items, list | tuple) or not set(map(type, items)) <= set(kinds):
        raise BankmlError(f"{name} must be an array of {kinds[0].__name__}")
    if str in kinds and re.search("[\ud800-\udfff]", "".join(items)):
        raise BankmlError(f"{name} has an entry that is not valid UTF-8")
    if len(items) < at_least:
        raise BankmlError(f"{name} has {len(items)} entries and needs at least {at_least}")
    return list(items)


def listed_ids(metadata: Mapping[str, Any], key: str, size: int) -> tuple[int, ...]:
    """Those of the optional list `tokenizer.ggml.<key>` that are in the vocabulary."""
    listed = array(metadata, key, int) if f"tokenizer.ggml.{key}" in metadata else []
    return tuple(token for token in listed if 0 <= token < size)


def read_vocabulary(metadata: Mapping[str, Any], default_bos: int, default_eos: int) -> Vocabulary:
    listed = array(metadata, "tokens", str, at_least=1)
    texts = [text or f"[EMPTY_{token}]" for token, text in enumerate(listed)]
    size = len(texts)
    ids = dict(zip(texts, range(size), strict=True))
    if len(ids) < size:
        raise BankmlError(f"the vocabulary lists {Counter(texts).most_common(1)[0][0]!r} more than once")
    types = [NORMAL] * size
    if "tokenizer.ggml.token_type" in metadata:
        types = array(metadata, "token_type", int, at_least=size)[:size]
    bos = _named_id(metadata, "bos", size, default_bos)
    eos = _named_id(metadata, "eos", size, default_eos)
    ends = _mark_infill(metadata, ids, types) | _mark_ends(ids, types)
    ends |= {eos, _named_id(metadata, "eot", size), _named_id(metadata, "eom", size)}
    ends = _excuse_false_ends(ends, ids, types)
    # Ollama's key, for a checkpoint that names several.
    ends |= set(listed_ids(metadata, "eos_token_ids", size))
    shown = frozenset(
        text for text in ids.keys() & {*_ALWAYS_SHOWN, "<|end|>"} if types[ids[text]] != CONTROL
    )
    return Vocabulary(texts, types, ids, bos, eos, frozenset(end for end in ends if end is not None), shown)


def _named_id(metadata: Mapping[str, Any], role: str, size: int, default: int = -1) -> int | None:
    stated = setting(metadata, f"{role}_token_id", default)
    return next((token for token in (stated, default) if 0 <= token < size), None)


def _mark_infill(metadata: Mapping[str, Any], ids: dict[str, int], types: list[int]) -> set[int | None]:
    """Makes the fill-in-the-middle markers control tokens, and returns those that end a generation."""
    found = {}
    for roles, texts in _INFILL_TEXTS.items():
        stated = [_named_id(metadata, role, len(ids)) for role in roles.split()]
        token = next((token for token in stated if token is not None), None)
        if token is None:
            token = next((ids[text] for text in texts.split() if text in ids), None)
            if token is not None:
                types[token] = CONTROL
        found[roles] = token
    return {found["fim_pad"], found["fim_rep"], found["fim_sep"]}


def _mark_ends(ids: dict[str, int], types: list[int]) -> set[int]:
    ends = {ids[text] for text in _END_TEXTS.split() if text in ids}
    for token in ends:
        types[token] = CONTROL
    for text in ids.keys() & _ALWAYS_SHOWN:
        types[ids[text]] = USER_DEFINED
    return ends


def _excuse_false_ends(ends: set[int | None], ids: dict[str, int], types: list[int]) -> set[int | None]:
    """In some families <|end|> closes only one part of a turn, and in others </s> is plain HTML."""

    def has(*texts: str) -> bool:
        return any(text in ids for text in texts)

    excused = {}
    if has("<|end|>") and has("<|call|>", "<|calls|>") and has("<|return|>", "<|flush|>"):
        excused[ids["<|end|>"]] = USER_DEFINED
    if has("</s>") and has("<|tool_response>", '<rfl:parameter name="'):
        excused[ids["</s>"]] = NORMAL
    for token, kind in excused.items():
        types[token] = kind
    return ends - excused.keys()
