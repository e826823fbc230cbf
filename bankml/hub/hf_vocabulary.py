"""A checkpoint's vocabulary, special tokens and chat templates as GGUF's tokenizer keys."""

from pathlib import Path
from typing import Any

from gguf.constants import TokenType

from bankml.errors import BankmlError, log
from bankml.hub.hf_config import read_optional_json, read_text
from bankml.hub.hf_generation import end_ids, token_settings
from bankml.hub.hf_tokenizer import Token, Vocabulary, added_token, read_vocabulary

_ROLE_NAMES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "mask": "mask"}
_ADDED = TokenType.CONTROL, TokenType.USER_DEFINED


def tokenizer_metadata(folder: Path, size: int) -> dict[str, Any]:
    """`size` is the embedding's row count, which checkpoints often round up past their last token."""
    settings = read_optional_json(folder / "special_tokens_map.json") | read_optional_json(
        folder / "tokenizer_config.json"
    )
    vocabulary = read_vocabulary(folder, settings)
    tokens = _all_tokens(folder, vocabulary, settings, size)
    keys = _switches(vocabulary, settings)
    keys |= {"tokens": [token.text for token in tokens], "token_type": [int(token.kind) for token in tokens]}
    if keys["model"] != "gpt2":
        keys["scores"] = [token.score for token in tokens]
    keys |= _special_ids(folder, vocabulary, settings, keys["tokens"])
    keys |= _other_ends(folder, keys.get("eos_token_id"), size)
    for role in ("bos", "eos"):
        if keys[f"add_{role}_token"] and f"{role}_token_id" not in keys:
            raise BankmlError(f"{folder}: add_{role}_token is set, but no {role}_token is named")
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | _chat_templates(folder, settings)


def _other_ends(folder: Path, eos: int | None, size: int) -> dict[str, Any]:
    """Ollama's key lists every id that ends a reply. llama.cpp has room for two more than EOS."""
    others = [index for index in end_ids(folder, size) if index != eos]
    if not others:
        return {}
    roles = dict(zip(("eot_token_id", "eom_token_id"), others, strict=False))
    return {"eos_token_ids": others if eos is None else [eos, *others], **roles}


def _all_tokens(folder: Path, vocabulary: Vocabulary, settings: dict[str, Any], size: int) -> list[Token]:
    tokens = dict(vocabulary.tokens)
    for index, text, special in _later_tokens(folder, settings):
        if not (vocabulary.is_typed and index in tokens):
            tokens[index] = added_token(text, special, tokens.get(index), vocabulary.added_score)
    if vocabulary.keys["model"] == "llama":  # a text-only Gemma 3 lists an image token that it does not embed
        for index in [index for index, token in tokens.items() if index >= size and token.kind in _ADDED]:
            left_out = tokens.pop(index).text
            log.warning("token %r has no embedding, and is left out", left_out)
    if (last := max(tokens, default=0)) >= size:
        raise BankmlError(f"{folder}: token {tokens[last].text!r} has id {last}, but vocab_size is {size}")
    score = vocabulary.padding_score
    return [tokens.get(index) or Token(f"[PAD{index}]", TokenType.UNUSED, score) for index in range(size)]


def _later_tokens(folder: Path, settings: dict[str, Any]) -> list[tuple[int, str, bool]]:
    """(id, text, special) of tokens added after training. tokenizer.json lists its own."""
    plain = {} if (folder / "tokenizer.json").exists() else read_optional_json(folder / "added_tokens.json")
    try:
        later = [(int(index), text, False) for text, index in plain.items()]
        for index, token in settings.get("added_tokens_decoder", {}).items():
            later.append((int(index), token["content"], bool(token.get("special"))))
        if all(index >= 0 and isinstance(text, str) for index, text, _ in later):
            return later
    except (AttributeError, KeyError, TypeError, ValueError):
        pass
    raise BankmlError(f"{folder}: added_tokens_decoder or added_tokens.json does not pair ids with tokens")


def _switches(vocabulary: Vocabulary, settings: dict[str, Any]) -> dict[str, Any]:
    """On BOS and EOS, what the tokenizer does outranks its settings, as in llama.cpp's converter."""
    usual = {"add_bos_token": vocabulary.keys["model"] == "llama", "add_eos_token": False}
    keys = {key: settings.get(key, default) is True for key, default in usual.items()} | vocabulary.keys
    if keys["model"] == "llama" and isinstance(settings.get("add_prefix_space"), bool):
        keys["add_space_prefix"] = settings["add_prefix_space"]
    return keys | {"clean_spaces": settings.get("clean_up_tokenization_spaces") is True}


def _special_ids(
    folder: Path, vocabulary: Vocabulary, settings: dict[str, Any], texts: list[str]
) -> dict[str, int]:
    config = read_optional_json(folder / "generation_config.json") | token_settings(folder)
    ids = {}
    for role, name in _ROLE_NAMES.items():
        text = settings.get(f"{role}_token")
        text = text.get("content") if isinstance(text, dict) else text
        if text and text not in texts:
            if role in ("pad", "unk", "mask"):  # none is used to generate text
                continue
            raise BankmlError(f"{folder}: the {role}_token {text!r:.80} is not in the vocabulary")
        index = texts.index(text) if text else vocabulary.roles.get(role, config.get(f"{role}_token_id"))
        index = index[0] if isinstance(index, list) and index else index
        # Configs write -1, or keep another family's default, for a token that they do not have.
        if type(index) is int and 0 <= index < len(texts):
            ids[f"{name}_token_id"] = index
    return ids


def _chat_templates(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    templates = _listed_templates(folder, settings.get("chat_template", []))
    for path in sorted(folder.glob("additional_chat_templates/*.jinja")):
        templates[path.stem] = read_text(path)
    if (path := folder / "chat_template.jinja").exists():
        templates["default"] = read_text(path)
    elif (path := folder / "chat_template.json").exists():  # where a multimodal processor keeps it
        templates |= _listed_templates(folder, read_optional_json(path).get("chat_template"))
    keys: dict[str, Any] = {
        "tokenizer.chat_template" + ("" if name == "default" else f".{name}"): template
        for name, template in templates.items()
    }
    others = [name for name in templates if name != "default"]
    return keys | ({"tokenizer.chat_templates": others} if others else {})


def _listed_templates(folder: Path, listed: Any) -> dict[str, str]:
    if isinstance(listed, str):
        return {"default": listed}
    if isinstance(listed, list) and all(
        isinstance(entry, dict)
        and isinstance(entry.get("name"), str)
        and isinstance(entry.get("template"), str)
        for entry in listed
    ):
        return {entry["name"]: entry["template"] for entry in listed}
    raise BankmlError(f"{folder}: chat_template must be text, or a list of names and templates")
