"""The kinds of vocabulary, byte-level BPE, SentencePiece and Gemma 4's BPE, as `tokenizers` models."""

import re
from collections.abc import Mapping
from typing import Any

import tokenizers
from gguf.vocab import bytes_to_unicode
from tokenizers import models, normalizers, pre_tokenizers

from bankml.errors import BankmlError
from bankml.text.pretokenizers import PreTokenizer
from bankml.text.vocabulary import CONTROL, UNKNOWN, Vocabulary, array

SPACE_MARK = "▁"
Merges = list[tuple[str, str]]

# Byte-level BPE spells a visible byte as itself and the others, in order, from U+0100.
_BYTE_OF_CHARACTER = {character: bytes([byte]) for byte, character in bytes_to_unicode().items()}


def byte_level_bytes(text: str) -> bytes:
    return b"".join([_BYTE_OF_CHARACTER.get(character) or character.encode() for character in text])


def byte_token_bytes(text: str) -> bytes:
    if not re.fullmatch("<0x[0-9A-Fa-f]{2}>", text):
        raise BankmlError(f"byte token {text!r} is not of the form <0x41>")
    return bytes.fromhex(text[3:5])


def byte_level_model(
    metadata: Mapping[str, Any], vocabulary: Vocabulary, pre: PreTokenizer
) -> tokenizers.Tokenizer:
    """Ids past the end of the vocabulary stand for bytes that it lacks; the caller drops them."""
    # Left to itself the library would drop such a byte first, and then merge across the gap.
    lacking = [character for character in _BYTE_OF_CHARACTER if character not in vocabulary.ids]
    ids = vocabulary.ids | {character: len(vocabulary.ids) + n for n, character in enumerate(lacking)}
    model = _with_merges(ids, listed_merges(metadata), ignore_merges=pre.ignore_merges)
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in pre.patterns]
    spell_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    model.pre_tokenizer = pre_tokenizers.Sequence([*splits, spell_bytes])
    return model


def character_model(vocabulary: Vocabulary, merges: Merges, add_space: bool) -> tokenizers.Tokenizer:
    """SentencePiece's spelling and byte tokens, which Gemma 4 has too.

    Id `len(vocabulary.ids)` stands for a character that has neither a token nor byte tokens.
    """
    model = _with_merges(vocabulary.ids | {"": len(vocabulary.ids)}, merges, unk_token="", byte_fallback=True)
    prefix = [normalizers.Prepend(" ")] if add_space else []
    model.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE_MARK)])
    return model


def _with_merges(ids: dict[str, int], merges: Merges, **options: Any) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer(models.BPE(ids, merges, **options))
    except Exception as error:  # the library raises nothing narrower
        raise BankmlError(f"tokenizer.ggml.merges does not fit the vocabulary: {str(error)!r}") from error


def listed_merges(metadata: Mapping[str, Any]) -> Merges:
    # Of a repeated merge llama.cpp keeps the first, and `tokenizers` would keep the last.
    return [merge.partition(" ")[::2] for merge in dict.fromkeys(array(metadata, "merges", str))]


def merges_from_scores(metadata: Mapping[str, Any], vocabulary: Vocabulary) -> Merges:
    """SentencePiece joins whichever neighbours spell the best-scored token, the leftmost on a tie.

    Ties are the runs of one character, such as spaces. Ranking the longer left part first grows such
    a run from its left end, which comes to the same.
    """
    ids, scores = vocabulary.ids, array(metadata, "scores", float, int, at_least=len(vocabulary.ids))
    lengths = set(map(len, ids))
    ranked = sorted(
        (-scores[token], -cut, text[:cut], text[cut:])
        for text, token in ids.items()
        if vocabulary.types[token] not in (CONTROL, UNKNOWN)
        for cut in range(1, len(text))
        if cut in lengths and text[:cut] in ids and text[cut:] in ids
    )
    return [(left, right) for _, _, left, right in ranked]
