"""Reads a checkpoint's tokenizer files, and recognises the tokenizer as one that llama.cpp implements."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gguf.constants import TokenType
from sentencepiece import SentencePieceProcessor
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from bankml.architectures import MODEL_TYPES
from bankml.errors import BankmlError, errors_as
from bankml.hub.hf_config import read_json, read_text

NEVER_MERGED = -1e9  # a SentencePiece score below every real one
UNSCORED = -1000.0  # what llama.cpp's converter gives a token that was not trained


def split_pattern(digits: str) -> str:
    return (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
        + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def _cased_pattern(digits: str, contraction: str = "") -> str:
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    return (
        rf"[^\r\n\p{{L}}\p{{N}}]?{upper}*{lower}+{contraction}|[^\r\n\p{{L}}\p{{N}}]?{upper}+{lower}*{contraction}|"
        + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_QWEN2 = split_pattern(r"\p{N}")
_QWEN35 = _QWEN2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
_GPT4O = _cased_pattern(r"\p{N}{1,3}", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?")
# What transformers' classes split vocab.json's words by, where it is not GPT-2's own rule.
_CLASS_PATTERNS = {"GPT2Tokenizer": "", "Qwen2Tokenizer": _QWEN2, "Qwen3_5Tokenizer": _QWEN35}
# Other spellings within those patterns, which cut any text at the same places. LFM2.5 has the first three.
_SPELLINGS = {
    r"'(?i:[sdmt]|ll|ve|re)|": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|",
    r"|\s*[\r\n]|": r"|\s*[\r\n]+|",
    r"|\s+(?!\S)|\s|": r"|\s+(?!\S)|\s+|",
    r"]?+\p{L}+|": r"]?\p{L}+|",
    r"]++[\r\n]*|": r"]+[\r\n]*|",
}
# llama.cpp's name for each (steps that split the text, ignore_merges).
_PRE_TOKENIZERS = {
    (("gpt-2 words", "bytes"), False): "gpt-2",
    (("single digits", "gpt-2 words", "bytes"), False): "smollm",
    ((_QWEN2, "bytes"), False): "qwen2",
    ((_QWEN35, "bytes"), False): "qwen35",
    ((split_pattern(r"\p{N}{1,3}"), "bytes"), True): "llama-bpe",
    ((split_pattern(r"\p{N}{1,3}"), "bytes"), False): "dbrx",
    ((_cased_pattern(r"\p{N}"), "bytes"), True): "tekken",
    ((_GPT4O, "bytes"), False): "gpt-4o",
    ((_GPT4O, "bytes"), True): "gpt-4o",  # gpt-oss, which llama.cpp merges all the same
}
_SPACE_MARK = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_SPACE_PREFIX = {"type": "Prepend", "prepend": "▁"}
# Gemma's split finds nothing to cut at, as the spaces are gone by then.
_GEMMA_STEPS = [
    _SPACE_MARK,
    {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False},
]
_GEMMA4_TURN = "<|turn>"
# llama.cpp's converter makes these user-defined, so that a reply's text shows them.
_GEMMA4_SHOWN = '<|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>'
_LOOKS_SPECIAL = re.compile(r"<[|\uff5c].*[|\uff5c]>|<(pad|mask|2mass|unused.*)>|\[@BOS@\]")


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
    added_score: float = NEVER_MERGED
    padding_score: float = NEVER_MERGED
    is_typed: bool = False  # tokenizer_config.json does not change the tokens that are here


def read_vocabulary(folder: Path, settings: dict[str, Any]) -> Vocabulary:
    """`settings` are tokenizer_config.json's. They only say how to read vocab.json, and are not applied."""
    described, trained = folder / "tokenizer.json", folder / "tokenizer.model"
    if described.exists():
        return _from_json(described, read_text(described))
    if trained.exists():
        return _from_sentencepiece(trained)
    if (listed := folder / "vocab.json").exists():
        return _from_json(listed, _assembled(listed, settings).to_str())
    raise BankmlError(f"{folder} has no {described.name}, {trained.name} or {listed.name}")


def _assembled(vocab: Path, settings: dict[str, Any]) -> Tokenizer:
    """As transformers builds it from vocab.json and merges.txt, which leave the splitting to the class."""
    architecture = MODEL_TYPES.get(str(read_json(vocab.with_name("config.json")).get("model_type")))
    usual = architecture.tokenizer_class if architecture else ""
    kind = str(settings.get("tokenizer_class", usual)).removesuffix("Fast")
    if kind not in _CLASS_PATTERNS:
        raise BankmlError(
            f"{vocab} needs the tokenizer_class {' or '.join(_CLASS_PATTERNS)}, not {kind!r:.60}"
        )
    ids, lines = read_json(vocab), read_text(vocab.with_name("merges.txt")).split("\n")
    merges = [line.partition(" ")[::2] for line in lines if line and not line.startswith("#version")]
    # The library raises nothing narrower.
    with errors_as(f"{vocab} and merges.txt are not a valid tokenizer", Exception):
        tokenizer = Tokenizer(models.BPE(ids, merges))
    prefixed = settings.get("add_prefix_space") is True
    steps: list[Any] = [
        pre_tokenizers.ByteLevel(add_prefix_space=prefixed, use_regex=kind == "GPT2Tokenizer")
    ]
    if pattern := _CLASS_PATTERNS[kind]:
        tokenizer.normalizer = normalizers.NFC()
        steps.insert(0, pre_tokenizers.Split(Regex(pattern), "isolated"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    named = [settings.get(f"{role}_token") for role in ("bos", "eos", "unk", "pad")]
    texts = [token.get("content") if isinstance(token, dict) else token for token in named]
    tokenizer.add_special_tokens([text for text in texts if isinstance(text, str) and text in ids])
    return tokenizer


def added_token(text: str, special: bool, known: Token | None, score: float = NEVER_MERGED) -> Token:
    """llama.cpp also hides tokens spelt like control tokens, which some checkpoints forget to mark."""
    if known and (known.kind == TokenType.BYTE or (known.kind == TokenType.UNKNOWN and not special)):
        return known
    if special or _LOOKS_SPECIAL.fullmatch(text):
        return Token(text, TokenType.CONTROL, score)
    return Token(text.replace("▁", " "), TokenType.USER_DEFINED, score)


def _from_json(path: Path, text: str) -> Vocabulary:
    with errors_as(f"{path} is not a valid tokenizer", Exception):  # the library raises nothing narrower
        tokenizer = Tokenizer.from_str(text)
        probe = tokenizer.encode("a")
    # Written out again, every default is filled in and old spellings are gone.
    spec = json.loads(tokenizer.to_str())
    model = spec["model"]
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise BankmlError(
            f"{path}: only byte-level and SentencePiece BPE are supported, not this {model['type']}"
        )
    if _all_steps(spec) == _GEMMA_STEPS and model["byte_fallback"]:
        if any(added["content"] == _GEMMA4_TURN for added in spec["added_tokens"]):
            return _gemma4(spec)
        if (trained := path.with_name("tokenizer.model")).exists():  # Gemma 3, whose scores only this has
            return _from_sentencepiece(trained)
    byte_level = any(step["type"] == "ByteLevel" for step in _steps(spec["pre_tokenizer"], "pretokenizers"))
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


def _all_steps(spec: dict[str, Any]) -> list[dict[str, Any]]:
    return _steps(spec["normalizer"], "normalizers") + _steps(spec["pre_tokenizer"], "pretokenizers")


def _splits(step: dict[str, Any]) -> tuple[str, ...]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": words}:
            return ("gpt-2 words", "bytes") if words else ("bytes",)
        case {"type": "Digits", "individual_digits": True}:
            return ("single digits",)
        # The known patterns match all of a text, so keeping only their matches loses nothing.
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behaviour, "invert": invert} if (
            behaviour == "Isolated" or (behaviour == "Removed" and invert)
        ):
            pattern += "|"
            for other, usual in _SPELLINGS.items():
                pattern = pattern.replace(other, usual)
            return (pattern[:-1],)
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
        kind = TokenType.UNKNOWN if text == model["unk_token"] else _piece_kind(text)
        tokens[index] = Token(text, kind, scores.get(text, NEVER_MERGED))
    return tokens, {"model": "llama", "pre": "default", "add_space_prefix": prefixed}


def _piece_kind(text: str) -> TokenType:
    return TokenType.BYTE if re.fullmatch("<0x[0-9A-F]{2}>", text) else TokenType.NORMAL


def _gemma4(spec: dict[str, Any]) -> Vocabulary:
    """Its merges are kept as they are, and it always starts with BOS."""
    tokens = {at: Token(text, _piece_kind(text), UNSCORED) for text, at in spec["model"]["vocab"].items()}
    for added in spec["added_tokens"]:
        if (text := added["content"]) in _GEMMA4_SHOWN.split() or not (
            added["special"] or added["id"] in tokens
        ):
            tokens[added["id"]] = Token(text, TokenType.USER_DEFINED, UNSCORED)
        elif added["special"]:
            tokens[added["id"]] = Token(text, TokenType.CONTROL, UNSCORED)
    keys = {"model": "gemma4", "pre": "gemma4", "add_space_prefix": False, "add_bos_token": True}
    merges = [" ".join(pair) for pair in spec["model"]["merges"]]
    return Vocabulary(tokens, keys | {"merges": merges}, {}, UNSCORED, UNSCORED, is_typed=True)


def _prefixes_space(spec: dict[str, Any]) -> bool | None:
    """None unless spaces become U+2581 and nothing else is done to the text."""
    match steps := _all_steps(spec):
        case [{"type": "Metaspace", "replacement": "▁", "split": False, "prepend_scheme": scheme}]:
            return bool(scheme != "never")
    is_known = steps in ([_SPACE_MARK], [_SPACE_PREFIX, _SPACE_MARK], _GEMMA_STEPS)
    return _SPACE_PREFIX in steps if is_known else None


def _from_sentencepiece(path: Path) -> Vocabulary:
    with errors_as(f"{path} is not a SentencePiece model", OSError, RuntimeError):
        pieces = SentencePieceProcessor(model_file=str(path))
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
    stated = {role: index for role, index in roles.items() if index >= 0}
    return Vocabulary(tokens, keys, stated, added_score=UNSCORED, padding_score=10 * UNSCORED)
