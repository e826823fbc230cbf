"""Reads a checkpoint's tokenizer files, and recognises the tokenizer as one that llama.cpp implements."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gguf.constants import TokenType
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer

from bankml.errors import BankmlError
from bankml.gguf.hf_config import read_text

NEVER_MERGED = -1e9  # a SentencePiece score below every real one


def split_pattern(digits: str) -> str:
    return (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
        + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


# llama.cpp's name for each (steps that split the text, ignore_merges).
_PRE_TOKENIZERS = {
    (("gpt-2 words", "bytes"), False): "gpt-2",
    (("single digits", "gpt-2 words", "bytes"), False): "smollm",
    ((split_pattern(r"\p{N}"), "bytes"), False): "qwen2",
    ((split_pattern(r"\p{N}{1,3}"), "bytes"), True): "llama-bpe",
    ((split_pattern(r"\p{N}{1,3}"), "bytes"), False): "dbrx",
}
_SPACE_MARK = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_SPACE_PREFIX = {"type": "Prepend", "prepend": "▁"}


@dataclass(frozen=True)
class Token:
    text: str
    kind: TokenType
    score: float = NEVER_MERGED


@dataclass(frozen=True)
class Vocabulary:
    tokens: dict[int, Token]
    keys: dict[str, Any]  # under tokenizer.ggml
    roles: dict[str, int] = field(default_factory=dict)  # special ids that the tokenizer itself states


def read_vocabulary(folder: Path) -> Vocabulary:
    """Without the settings of tokenizer_config.json."""
    described, trained = folder / "tokenizer.json", folder / "tokenizer.model"
    if described.exists():
        return _from_json(described)
    if trained.exists():
        return _from_sentencepiece(trained)
    raise BankmlError(f"{folder} has neither {described.name} nor {trained.name}")


def added_token(text: str, special: bool, known: Token | None = None) -> Token:
    """llama.cpp also hides tokens spelt like control tokens, which some checkpoints forget to mark."""
    if known and known.kind in (TokenType.UNKNOWN, TokenType.BYTE):
        return known
    if special or re.fullmatch(r"<[|\uff5c].*[|\uff5c]>", text):
        return Token(text, TokenType.CONTROL)
    return Token(text.replace("▁", " "), TokenType.USER_DEFINED)


def _from_json(path: Path) -> Vocabulary:
    text = read_text(path)
    try:
        tokenizer = Tokenizer.from_str(text)
        probe = tokenizer.encode("a")
    except Exception as error:  # the library raises nothing narrower
        raise BankmlError(f"{path} is not a valid tokenizer: {error}") from error
    # Written out again, every default is filled in and old spellings are gone.
    spec = json.loads(tokenizer.to_str())
    model = spec["model"]
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise BankmlError(
            f"{path}: only byte-level and SentencePiece BPE are supported, not this {model['type']}"
        )
    steps = _steps(spec["pre_tokenizer"], "pretokenizers")
    byte_level = any(step["type"] == "ByteLevel" for step in steps)
    tokens, keys = (_byte_level if byte_level else _sentencepiece_like)(path, spec)
    for added in spec["added_tokens"]:
        tokens[added["id"]] = added_token(added["content"], added["special"], tokens.get(added["id"]))
    roles = {}
    if spec["post_processor"]:
        real = [index for index, attended in enumerate(probe.attention_mask) if attended]
        for role, index in (("bos", real[:1]), ("eos", real[-1:])):
            keys[f"add_{role}_token"] = wrapped = bool(index and probe.special_tokens_mask[index[0]])
            if wrapped:
                roles[role] = probe.ids[index[0]]
    return Vocabulary(tokens, keys, roles)


def _steps(stage: dict[str, Any] | None, plural: str) -> list[dict[str, Any]]:
    if stage and stage["type"] == "Sequence":
        return [step for part in stage[plural] for step in _steps(part, plural)]
    return [stage] if stage else []


def _splits(step: dict[str, Any]) -> tuple[str, ...]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": words}:
            return ("gpt-2 words", "bytes") if words else ("bytes",)
        case {"type": "Digits", "individual_digits": True}:
            return ("single digits",)
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return (pattern,)
    return ("unknown",)


def _unrecognised(path: Path, spec: dict[str, Any]) -> BankmlError:
    stages = {key: spec[key] for key in ("normalizer", "pre_tokenizer")}
    stages |= {key: spec["model"][key] for key in ("ignore_merges", "byte_fallback")}
    return BankmlError(
        f"{path}: this way of splitting text is not recognised, and a guess would give wrong tokens: "
        f"{json.dumps(stages):.800}"
    )


def _byte_level(path: Path, spec: dict[str, Any]) -> tuple[dict[int, Token], dict[str, Any]]:
    model, normalisers = spec["model"], _steps(spec["normalizer"], "normalizers")
    splits = tuple(
        split for step in _steps(spec["pre_tokenizer"], "pretokenizers") for split in _splits(step)
    )
    pre = _PRE_TOKENIZERS.get((splits, model["ignore_merges"]))
    if pre is None or normalisers not in ([], [{"type": "NFC"}]):
        raise _unrecognised(path, spec)
    if not model["merges"]:
        raise BankmlError(f"{path} has no merges, and llama.cpp loads no BPE vocabulary without them")
    keys = {"model": "gpt2", "pre": pre, "merges": [" ".join(pair) for pair in model["merges"]]}
    tokens = {index: Token(text, TokenType.NORMAL) for text, index in model["vocab"].items()}
    return tokens, keys | ({"normalizer.nfc": True} if normalisers else {})


def _sentencepiece_like(path: Path, spec: dict[str, Any]) -> tuple[dict[int, Token], dict[str, Any]]:
    """SentencePiece merges the pair whose result scores highest, so a token scores minus its merge's rank."""
    model, prefixed = spec["model"], _prefixes_space(spec)
    if prefixed is None or not model["byte_fallback"]:
        raise _unrecognised(path, spec)
    scores = {"".join(pair): -float(rank) for rank, pair in reversed(list(enumerate(model["merges"])))}
    tokens = {}
    for text, index in model["vocab"].items():
        kind = TokenType.BYTE if re.fullmatch("<0x[0-9A-F]{2}>", text) else TokenType.NORMAL
        kind = TokenType.UNKNOWN if text == model["unk_token"] else kind
        tokens[index] = Token(text, kind, scores.get(text, NEVER_MERGED))
    return tokens, {"model": "llama", "pre": "default", "add_space_prefix": prefixed}


def _prefixes_space(spec: dict[str, Any]) -> bool | None:
    """None unless spaces become U+2581 and nothing else is done to the text."""
    steps = _steps(spec["normalizer"], "normalizers") + _steps(spec["pre_tokenizer"], "pretokenizers")
    match steps:
        case [{"type": "Metaspace", "replacement": "▁", "split": False, "prepend_scheme": scheme}]:
            return bool(scheme != "never")
    return _SPACE_PREFIX in steps if steps in ([_SPACE_MARK], [_SPACE_PREFIX, _SPACE_MARK]) else None


def _from_sentencepiece(path: Path) -> Vocabulary:
    try:
        pieces = SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError) as error:
        raise BankmlError(f"{path} is not a SentencePiece model: {error}") from error
    tests = {
        TokenType.UNKNOWN: pieces.is_unknown,
        TokenType.CONTROL: pieces.is_control,
        TokenType.UNUSED: pieces.is_unused,
        TokenType.BYTE: pieces.is_byte,
    }
    tokens = {}
    for index in range(pieces.vocab_size()):
        kind = next((kind for kind, test in tests.items() if test(index)), TokenType.NORMAL)
        tokens[index] = Token(pieces.id_to_piece(index), kind, pieces.get_score(index))
    if not any(token.kind == TokenType.BYTE for token in tokens.values()):
        raise BankmlError(f"{path} has no byte tokens, which llama.cpp needs for unknown characters")
    keys = {"model": "llama", "pre": "default", "add_space_prefix": pieces.normalize("a").startswith("▁")}
    roles = {"bos": pieces.bos_id(), "eos": pieces.eos_id(), "unk": pieces.unk_id()}
    return Vocabulary(tokens, keys, {role: index for role, index in roles.items() if index >= 0})
