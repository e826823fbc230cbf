"""A checkpoint's generation_config.json: its sampling defaults, and the ids that end a reply."""

from pathlib import Path
from typing import Any

from bankml.errors import BankmlError
from bankml.gguf.header import ValueType
from bankml.hub.hf_config import read_json, read_optional_json

_FILE = "generation_config.json"
# The name under general.sampling and its type, as llama.cpp's converter has them. The later of two wins.
_SAMPLING = {
    "sequence": ("sequence", "STRING"),
    "top_k": ("top_k", "INT32"),
    "top_p": ("top_p", "FLOAT32"),
    "min_p": ("min_p", "FLOAT32"),
    "xtc_probability": ("xtc_probability", "FLOAT32"),
    "xtc_threshold": ("xtc_threshold", "FLOAT32"),
    "temperature": ("temp", "FLOAT32"),
    "penalty_last_n": ("penalty_last_n", "INT32"),
    "repetition_penalty": ("penalty_repeat", "FLOAT32"),
    "penalty_repeat": ("penalty_repeat", "FLOAT32"),
    "mirostat": ("mirostat", "INT32"),
    "mirostat_tau": ("mirostat_tau", "FLOAT32"),
    "mirostat_eta": ("mirostat_eta", "FLOAT32"),
}
SAMPLING_TYPES = {f"general.sampling.{name}": ValueType(kind) for name, kind in _SAMPLING.values()}


def sampling_metadata(folder: Path) -> dict[str, Any]:
    settings, keys = read_optional_json(folder / _FILE), {}
    for setting, (name, kind) in _SAMPLING.items():
        if setting in settings:
            if not _fits(value := settings[setting], kind):
                raise BankmlError(f"{folder / _FILE}: {setting} must fit {kind}, and is {value!r:.60}")
            keys[f"general.sampling.{name}"] = value
    return keys


def suppressed_metadata(folder: Path, size: int) -> dict[str, Any]:
    """The tokens that llama.cpp's sampler never picks."""
    ids = read_optional_json(folder / _FILE).get("suppress_tokens", [])
    if not isinstance(ids, list) or any(type(index) is not int or not 0 <= index < size for index in ids):
        raise BankmlError(f"{folder / _FILE}: suppress_tokens must list ids below {size}, not {ids!r:.60}")
    return {"tokenizer.ggml.suppress_tokens": ids} if ids else {}


def token_settings(folder: Path) -> dict[str, Any]:
    """config.json, over its `text_config`, where a multimodal checkpoint may keep its special ids."""
    config = read_json(folder / "config.json")
    inner = config.get("text_config")
    return inner | config if isinstance(inner, dict) else config


def end_ids(folder: Path, size: int) -> list[int]:
    """A lone id in config.json is left out: it is often another family's default."""
    of_model = token_settings(folder).get("eos_token_id")
    own = read_optional_json(folder / _FILE).get("eos_token_id", [])
    ids = [*(own if isinstance(own, list) else [own]), *(of_model if isinstance(of_model, list) else [])]
    if any(type(index) is not int for index in ids):
        raise BankmlError(f"{folder}: eos_token_id must be an id or a list of ids, not {ids!r:.60}")
    return [index for index in dict.fromkeys(ids) if 0 <= index < size]


def _fits(value: Any, kind: str) -> bool:
    if kind == "STRING":
        return isinstance(value, str)
    return type(value) in (int, float) and abs(value) < 2**31 and (kind == "FLOAT32" or not value % 1)
