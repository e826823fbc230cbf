"""Reads a Hugging Face config.json. What GGUF and llama.cpp cannot express is refused, never approximated."""

import json
import math
from pathlib import Path
from typing import Any

from bankml import files
from bankml.errors import BankmlError
from bankml.gguf.geometry import CONVOLUTION_TAPS, QKV, Geometry, Rope
from bankml.gguf.header import MAX_HEADER_BYTES
from bankml.gguf.hyperparameters import MAX_LAYERS

MAX_VOCABULARY = 1 << 20
_MAX_SIZE = (1 << 31) - 1

_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "lfm2": "lfm2"}
_LAYER_TYPES = "conv", "full_attention"
# The first Llamas are older than these keys, and leave them out to mean full heads and this base.
_FIRST_LLAMAS_BASE = 10000
# Settings that change the arithmetic, with the only value that llama.cpp computes.
_FIXED = {"hidden_act": "silu", "partial_rotary_factor": 1, "rope_interleaved": False}
_FIXED_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "mscale_all_dim": 0}


def read_text(path: Path) -> str:
    return files.read_text(path, MAX_HEADER_BYTES)


def read_json(path: Path) -> dict[str, Any]:
    """The file's object without its null members, which transformers treats as absent."""
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise BankmlError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise BankmlError(f"{path} must hold a JSON object")
    return _without_nulls(content)


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def read_geometry(path: Path) -> Geometry:
    config = read_json(path)
    try:
        return _geometry(config)
    except BankmlError as error:
        raise BankmlError(f"{path}: {error}") from None


def _geometry(config: dict[str, Any]) -> Geometry:
    architecture = _architecture(config)
    is_llama, is_hybrid = architecture == "llama", architecture == "lfm2"
    config = _with_usual_names(config) if is_hybrid else config
    _refuse_other_arithmetic(config)
    hidden, heads = _size(config, "hidden_size"), _size(config, "num_attention_heads")
    kv_heads = _size(config, "num_key_value_heads", default=heads if is_llama else None)
    if "head_dim" not in config and architecture != "qwen3" and hidden % heads:
        raise BankmlError(f"num_attention_heads is {heads}, which does not divide hidden_size, {hidden}")
    head_size = _size(config, "head_dim", default=None if architecture == "qwen3" else hidden // heads)
    if heads % kv_heads:
        raise BankmlError(f"num_key_value_heads is {kv_heads}, which does not divide the {heads} heads")
    if head_size % 2:
        raise BankmlError(f"head_dim is {head_size}, but RoPE needs an even size")
    if architecture in ("qwen2", "lfm2") and heads * head_size != hidden:
        raise BankmlError(f"head_dim is {head_size}, but GGUF needs hidden_size over the heads here")
    layers = _size(config, "num_hidden_layers", limit=MAX_LAYERS)
    return Geometry(
        architecture=architecture,
        layers=layers,
        hidden=hidden,
        feed_forward=_lfm2_feed_forward(config) if is_hybrid else _size(config, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocabulary=_size(config, "vocab_size", limit=MAX_VOCABULARY),
        context=_size(config, "max_position_embeddings"),
        rope=_rope(config, architecture),
        tied=_flag(config, "tie_word_embeddings"),
        norm_epsilon=_positive(config, "norm_eps" if is_hybrid else "rms_norm_eps"),
        biased=_biased(config, architecture),
        convolution_layers=_convolution_layers(config, layers) if is_hybrid else frozenset(),
    )


def _with_usual_names(config: dict[str, Any]) -> dict[str, Any]:
    """LFM2 has older names for two keys, and transformers lets those win.

    Its published configs leave out that the output is tied. If it is not, `lm_head` is refused as different.
    """
    older = {"intermediate_size": "block_ff_dim", "tie_word_embeddings": "tie_embedding"}
    return (
        {"tie_word_embeddings": True} | config | {k: config[old] for k, old in older.items() if old in config}
    )


def _lfm2_feed_forward(config: dict[str, Any]) -> int:
    width = _size(config, "intermediate_size")
    _present(config, "block_auto_adjust_ff_dim", None)
    if not _flag(config, "block_auto_adjust_ff_dim"):
        return width
    width = int(_positive(config, "block_ffn_dim_multiplier") * (2 * width // 3))
    return width + -width % _size(config, "block_multiple_of")


def _convolution_layers(config: dict[str, Any], layers: int) -> frozenset[int]:
    _present(config, "conv_L_cache", None)
    _require(config, {"conv_L_cache": CONVOLUTION_TAPS, "conv_bias": False})
    if "layer_types" not in config and "full_attn_idxs" in config:
        attending = config["full_attn_idxs"]
        if not isinstance(attending, list) or any(n not in range(layers) for n in attending):
            raise BankmlError(f"full_attn_idxs must list layers below {layers}, not {attending!r:.60}")
        types = [_LAYER_TYPES[layer in attending] for layer in range(layers)]
    else:
        types = _present(config, "layer_types", None)
    if not isinstance(types, list) or any(kind not in _LAYER_TYPES for kind in types):
        raise BankmlError(f"layer_types must be a list of {' and '.join(_LAYER_TYPES)}, not {types!r:.60}")
    if len(types) != layers:
        raise BankmlError(f"layer_types has {len(types)} entries, but num_hidden_layers is {layers}")
    if set(types) == {"conv"}:
        raise BankmlError("layer_types has no full_attention, and GGUF's LFM2 needs one")
    return frozenset(layer for layer, kind in enumerate(types) if kind == "conv")


def _architecture(config: dict[str, Any]) -> str:
    name = config.get("model_type")
    if not isinstance(name, str) or name not in _ARCHITECTURES:
        raise BankmlError(
            f"model_type is {name!r:.60}; bankml converts {', '.join(_ARCHITECTURES)}. "
            "A GGUF file of any architecture can still be benchmarked"
        )
    return _ARCHITECTURES[name]


def _refuse_other_arithmetic(config: dict[str, Any]) -> None:
    _require(config, _FIXED)
    if "quantization_config" in config:
        raise BankmlError("it has a quantization_config; convert the unquantised checkpoint")
    if _flag(config, "use_sliding_window"):
        raise BankmlError("use_sliding_window is set, and sliding-window attention is not supported")
    has_window = config["model_type"] == "mistral" and "sliding_window" in config
    if has_window and _size(config, "sliding_window") < _size(config, "max_position_embeddings"):
        raise BankmlError("sliding_window is set, and sliding-window attention is not supported")


def _biased(config: dict[str, Any], architecture: str) -> tuple[str, ...]:
    if architecture == "qwen2":
        return QKV
    attention = (*QKV, "attn_output") if _flag(config, "attention_bias") else ()
    feed_forward = ("ffn_gate", "ffn_up", "ffn_down") if _flag(config, "mlp_bias") else ()
    if architecture != "llama" and attention + feed_forward:
        raise BankmlError(f"attention_bias or mlp_bias is set, but GGUF's {architecture} has no such biases")
    return attention + feed_forward


def _rope(config: dict[str, Any], architecture: str) -> Rope:
    """transformers 4 writes `rope_scaling` and `rope_theta`; 5 gathers both in `rope_parameters`."""
    sections = [config.get(key, {}) for key in ("rope_parameters", "rope_scaling")]
    if not all(isinstance(section, dict) for section in sections):
        raise BankmlError("rope_parameters and rope_scaling must be JSON objects")
    # Model cards tell people to add `rope_scaling` for a long context, and transformers lets it win.
    rope = config | _without_nulls(sections[1] or sections[0])
    if any(isinstance(value, dict) for value in (sections[1] or sections[0]).values()):
        raise BankmlError("rope_parameters differ by layer type, which is not supported")
    _require(rope, _FIXED)
    absent = _FIRST_LLAMAS_BASE if architecture == "llama" else None
    base = _positive(rope, "rope_theta", default=sections[0].get("rope_theta", absent))
    scaling = rope.get("rope_type", rope.get("type", "default"))
    if scaling == "default":
        return Rope(base)
    if scaling == "linear":
        return Rope(base, scaling, _positive(rope, "factor"))
    if scaling == "yarn":
        return _yarn(rope, base)
    if scaling == "llama3" and architecture == "llama":
        return _llama3(rope, base)
    raise BankmlError(f"rope_type {scaling!r:.60} is not supported for {architecture}")


def _yarn(rope: dict[str, Any], base: float) -> Rope:
    _require(rope, _FIXED_YARN)
    context = _size(rope, "max_position_embeddings")
    original = _size(rope, "original_max_position_embeddings", default=context)
    factor = _positive(rope, "factor", default=context / original)
    if factor < 1:
        raise BankmlError(f"YaRN's factor is {factor}, but must be at least 1")
    implied = 1 + 0.1 * math.log(factor)
    return Rope(
        base, "yarn", factor, original, _positive(rope, "attention_factor", default=implied) / implied
    )


def _llama3(rope: dict[str, Any], base: float) -> Rope:
    low, high = _positive(rope, "low_freq_factor"), _positive(rope, "high_freq_factor")
    if low >= high:
        raise BankmlError(f"low_freq_factor is {low}, but must be below high_freq_factor, {high}")
    original = _size(rope, "original_max_position_embeddings")
    return Rope(base, "llama3", _positive(rope, "factor"), original, low_turns=low, high_turns=high)


def _without_nulls(section: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in section.items() if value is not None}


def _require(config: dict[str, Any], fixed: dict[str, Any]) -> None:
    for key, only in fixed.items():
        if config.get(key, only) != only:
            raise BankmlError(f"{key} is {config[key]!r:.60}; only {only!r} is supported")


def _present(config: dict[str, Any], key: str, default: Any) -> Any:
    if (value := config.get(key, default)) is None:
        raise BankmlError(f"{key} is missing")
    return value


def _size(config: dict[str, Any], key: str, default: int | None = None, limit: int = _MAX_SIZE) -> int:
    value = _present(config, key, default)
    if type(value) not in (int, float) or not 1 <= value <= limit or value % 1:
        raise BankmlError(f"{key} must be a whole number from 1 to {limit}, not {value!r:.60}")
    return int(value)


def _positive(config: dict[str, Any], key: str, default: float | None = None) -> float:
    value = _present(config, key, default)
    if type(value) not in (int, float) or not 1e-38 < value < 1e38:
        raise BankmlError(f"{key} must be a positive number within float32's range, not {value!r:.60}")
    return float(value)


def _flag(config: dict[str, Any], key: str) -> bool:
    value = config.get(key, False)
    if not isinstance(value, bool):
        raise BankmlError(f"{key} must be true or false, not {value!r:.60}")
    return value
