"""Reads a Hugging Face config.json. What GGUF and llama.cpp cannot express is refused, never approximated."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from bankml import files
from bankml.architectures import MODEL_TYPES, Architecture
from bankml.architectures.config import Config, with_llama3_scaling, with_proportion, with_yarn
from bankml.architectures.record import QKV
from bankml.architectures.settings import Settings, flag, positive, require, section, size, without_nulls
from bankml.errors import BankmlError, errors_as
from bankml.gguf.header import MAX_HEADER_BYTES
from bankml.gguf.hyperparameters import MAX_LAYERS
from bankml.parsing import json_object
from bankml_kernels.ops import Rope

MAX_VOCABULARY = 1 << 20
_MAX_HEAD_SIZE = 1 << 16

# Settings that change the arithmetic, with the only value that llama.cpp computes.
_FIXED = {"hidden_act": "silu", "rope_interleaved": False}
_FIXED_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "mscale_all_dim": 0}
_WRAPPERS_OWN = "model_type", "tie_word_embeddings", "quantization_config"


def read_text(path: Path) -> str:
    return files.read_text(path, MAX_HEADER_BYTES)


def read_json(path: Path) -> dict[str, Any]:
    """The file's object without its null members, which transformers treats as absent."""
    return without_nulls(json_object(read_text(path), str(path)))


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def checkpoint_config(path: Path) -> Config:
    settings = read_json(path)
    with errors_as(str(path), BankmlError):
        return _config(settings)


def _config(settings: Settings) -> Config:
    architecture = _architecture(settings)
    settings = architecture.usual_settings(_unwrapped(settings) if architecture.other_parts else settings)
    _refuse_other_arithmetic(settings)
    width, heads = size(settings, "hidden_size"), size(settings, "num_attention_heads")
    head_size = _head_size(settings, architecture, width, heads)
    rope, rope_scaling = _rope(settings, architecture, head_size)
    usual = Config(
        architecture=architecture,
        layers=size(settings, "num_hidden_layers", limit=MAX_LAYERS),
        width=width,
        feed_forward=size(settings, "intermediate_size"),
        heads=heads,
        kv_heads=size(settings, "num_key_value_heads"),
        head_size=head_size,
        vocabulary=size(settings, "vocab_size", limit=MAX_VOCABULARY),
        trained_context=size(settings, "max_position_embeddings"),
        rope=rope,
        tied=flag(settings, "tie_word_embeddings"),
        rope_scaling=rope_scaling,
        norm_epsilon=positive(settings, "rms_norm_eps"),
        biased=_biased(settings, architecture),
    )
    config = architecture.read_settings(settings, usual)
    for kv_heads in filter(None, config.layer_kv_heads):
        if heads % kv_heads:
            raise BankmlError(f"num_key_value_heads is {kv_heads}, which does not divide the {heads} heads")
    return config


def _unwrapped(settings: Settings) -> Settings:
    """The output matrix is the wrapper's, so it has the last word on tying."""
    if "text_config" not in settings:
        return settings
    outer = {key: settings[key] for key in _WRAPPERS_OWN if key in settings}
    return section(settings, "text_config") | outer


def _architecture(settings: Settings) -> Architecture:
    name = settings.get("model_type")
    if not isinstance(name, str) or name not in MODEL_TYPES:
        raise BankmlError(
            f"model_type is {name!r:.60}; bankml converts {', '.join(MODEL_TYPES)}. "
            "A GGUF file of any architecture can still be benchmarked"
        )
    return MODEL_TYPES[name]


def _refuse_other_arithmetic(settings: Settings) -> None:
    require(settings, _FIXED)
    if "quantization_config" in settings:
        raise BankmlError("it has a quantization_config; convert the unquantised checkpoint")
    if flag(settings, "use_sliding_window"):
        raise BankmlError("use_sliding_window is set, and sliding-window attention is not supported")


def _head_size(settings: Settings, architecture: Architecture, width: int, heads: int) -> int:
    if "head_dim" not in settings and width % heads:
        raise BankmlError(f"num_attention_heads is {heads}, which does not divide hidden_size, {width}")
    head_size = size(settings, "head_dim", default=width // heads, limit=_MAX_HEAD_SIZE)
    if head_size % 2 or head_size < 4:
        raise BankmlError(f"head_dim is {head_size}, but RoPE needs an even size from 4")
    if not architecture.free_head_size and heads * head_size != width:
        raise BankmlError(f"head_dim is {head_size}, but GGUF needs hidden_size over the heads here")
    return head_size


def _biased(settings: Settings, architecture: Architecture) -> tuple[str, ...]:
    if architecture.biased:  # transformers then reads neither setting
        return ()
    attention = (*QKV, "attn_output") if flag(settings, "attention_bias") else ()
    feed_forward = ("ffn_gate", "ffn_up", "ffn_down") if flag(settings, "mlp_bias") else ()
    if not architecture.optional_biases and attention + feed_forward:
        raise BankmlError(
            f"attention_bias or mlp_bias is set, but GGUF's {architecture.name} has no such biases"
        )
    return attention + feed_forward


def _rope(settings: Settings, architecture: Architecture, head_size: int) -> tuple[Rope, str]:
    """With GGUF's name for its scaling.

    transformers 4 writes `rope_scaling` and `rope_theta`; 5 gathers both in `rope_parameters`.
    """
    parameters, scaling = section(settings, "rope_parameters"), section(settings, "rope_scaling")
    # Model cards tell people to add `rope_scaling` for a long context, and transformers lets it win.
    settings = settings | (own := scaling if settings.get("rope_scaling") else parameters)
    if any(isinstance(value, dict) for value in own.values()):
        raise BankmlError("rope_parameters differ by layer type, which is not supported")
    require(settings, _FIXED)
    kind = settings.get("rope_type", settings.get("type", "default"))
    if kind not in architecture.rope_types:
        raise BankmlError(f"rope_type {kind!r:.60} is not supported for {architecture.name}")
    dims = head_size if kind == "proportional" else _rotated_size(settings, architecture, head_size)
    base = positive(settings, "rope_theta", parameters.get("rope_theta", architecture.default_rope_base))
    rope = Rope(dims, base, architecture.rope_pairing)
    if kind == "proportional":
        require(settings, {"factor": 1})
        return with_proportion(rope, _rotary_factor(settings, 1)), "none"
    if kind == "linear":
        return replace(rope, frequency_scale=1 / positive(settings, "factor")), kind
    if kind == "yarn":
        return _yarn(settings, rope), kind
    return _llama3(settings, rope) if kind == "llama3" else rope, "none"


def _rotary_factor(settings: Settings, default: float) -> float:
    if (factor := positive(settings, "partial_rotary_factor", default)) > 1:
        raise BankmlError(f"partial_rotary_factor is {factor}, but must be at most 1")
    return factor


def _rotated_size(settings: Settings, architecture: Architecture, head_size: int) -> int:
    if architecture.default_rotary_factor is None:
        require(settings, {"partial_rotary_factor": 1})
        return head_size
    dims = int(head_size * _rotary_factor(settings, architecture.default_rotary_factor))
    if dims % 2 or dims < 4:
        raise BankmlError(
            f"partial_rotary_factor leaves {dims} of a head, but RoPE needs an even size from 4"
        )
    return dims


def _yarn(settings: Settings, rope: Rope) -> Rope:
    require(settings, _FIXED_YARN)
    context = size(settings, "max_position_embeddings")
    original = size(settings, "original_max_position_embeddings", default=context)
    factor = positive(settings, "factor", default=context / original)
    if factor < 1:
        raise BankmlError(f"YaRN's factor is {factor}, but must be at least 1")
    implied = 1 + 0.1 * math.log(factor)
    return with_yarn(rope, factor, original, positive(settings, "attention_factor", implied) / implied)


def _llama3(settings: Settings, rope: Rope) -> Rope:
    low, high = positive(settings, "low_freq_factor"), positive(settings, "high_freq_factor")
    if low >= high:
        raise BankmlError(f"low_freq_factor is {low}, but must be below high_freq_factor, {high}")
    original = size(settings, "original_max_position_embeddings")
    return with_llama3_scaling(rope, positive(settings, "factor"), original, low, high)
