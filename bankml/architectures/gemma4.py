"""Gemma 4: Gemma 3's block, with wider heads where there is no window, and scores that are not scaled.

The small models give each block an embedding of its own, and their last layers read earlier layers' caches.
The large ones take their values from their keys, and may have experts beside the dense feed-forward.
"""

import math
from dataclasses import replace
from typing import Any

from bankml.architectures.blocks import Block, Dense, DenseAndExperts
from bankml.architectures.config import Config
from bankml.architectures.experts import checkpoint_experts, expert_keys, read_experts
from bankml.architectures.gemma3 import (
    GEMMA3,
    SOFTCAP,
    WINDOW_ROPE_BASE,
    checkpoint_softcap,
    gemma_settings,
    window_rope,
)
from bankml.architectures.keys import Keys
from bankml.architectures.record import Architecture
from bankml.architectures.settings import Settings, flag, layers_of_type, present, require, section, size
from bankml.architectures.storage import EXPERT
from bankml.architectures.windows import Window, attention_of, read_window, window_keys
from bankml.errors import BankmlError

_SHARED, _PER_LAYER = "attention.shared_kv_layers", "embedding_length_per_layer_input"
_KEY, _VALUE, _ROTATED = "attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"
_USUAL_SOFTCAP = 30
_SIZES = "head_dim", "num_key_value_heads"  # the settings that differ between the two types of layer


def _block(config: Config, layer: int, plain: Block) -> Block:
    attention, own = attention_of(plain, config.window, layer), config.layers - config.shared_kv_layers
    attention = replace(
        attention,
        query_gain=math.sqrt(attention.head_size),
        value_norm=True,
        keys_are_values=layer in config.valueless_layers,
        cache_of=None if layer < own else own - (2 if attention.window else 1),
    )
    dense = Dense(config.layer_feed_forward[layer], "geglu")
    feed_forward = DenseAndExperts(dense, config.experts) if config.experts else dense
    return Block(
        attention, feed_forward, post_norms=True, per_layer_width=config.per_layer_width, scaled=True
    )


def _can_share(sliding: frozenset[int], own: int) -> bool:
    """llama.cpp shares the caches of the last two layers that have their own."""
    return own - 2 in sliding and own - 1 not in sliding


def _read(keys: Keys, config: Config) -> Config:
    head_size, shared = keys.count(_KEY), keys.count(_SHARED, 0, least=0)
    if keys.count(_VALUE) != head_size:
        raise keys.refusal(_VALUE, f"must equal the head size, {head_size}")
    if (dims := keys.count(_ROTATED, config.rope.dims)) not in range(4, head_size + 1, 2):
        raise keys.refusal(_ROTATED, f"must be even and from 4 to the head size, {head_size}")
    rope = replace(config.rope, dims=dims, base=WINDOW_ROPE_BASE, frequency_scale=1.0, frequency_factors=None)
    window, own = read_window(keys, config.layers, None, rope, head_size), config.layers - shared
    if shared and not _can_share(window.layers, own):
        raise keys.refusal(_SHARED, "must leave a layer with a window, and then one without, to be shared")
    return replace(
        config,
        feed_forward=tuple(keys.per_layer("feed_forward_length", config.layers)),
        window=window,
        experts=read_experts(keys, "geglu") if "blk.0.ffn_gate_inp.weight" in keys.tensors else None,
        softcap=keys.number(SOFTCAP, _USUAL_SOFTCAP),
        per_layer_width=keys.count(_PER_LAYER, least=0),
        shared_kv_layers=shared,
        valueless_layers=frozenset(
            layer
            for layer in range(own)
            if not any(f"blk.{layer}.attn_{kind}.weight" in keys.tensors for kind in ("v", "qkv"))
        ),
    )


def _own_keys(config: Config) -> dict[str, Any]:
    assert config.window
    return {
        **window_keys(config.window, config.layers),
        **dict.fromkeys([_KEY, _VALUE], config.window.head_size),
        _ROTATED: config.window.rope.dims,
        _SHARED: config.shared_kv_layers,
        _PER_LAYER: config.per_layer_width,
        SOFTCAP: float(config.softcap),
        **expert_keys(config.experts),
    }


def _usual_settings(settings: Settings) -> Settings:
    """The usual sizes are those of the layers without a window. The others' go under `sliding_sizes`."""
    require(settings, {"use_bidirectional_attention": "vision"})  # which leaves text causal
    present(section(settings, "rope_parameters"), "full_attention")
    layers = size(settings, "num_hidden_layers")
    sliding = layers_of_type(settings, "sliding_attention", layers)
    if layers - 1 in sliding:
        raise BankmlError("layer_types must end with full_attention")
    own = {key: size(settings, key) for key in _SIZES}
    return gemma_settings(settings) | own | _full_sizes(settings, sliding, layers) | {"sliding_sizes": own}


def _full_sizes(settings: Settings, sliding: frozenset[int], layers: int) -> Settings:
    """Published configs have `global_` settings. transformers now saves them for each layer instead."""
    if "per_layer_config" not in settings:
        sizes = {"head_dim": size(settings, "global_head_dim")}
        if flag(settings, "attention_k_eq_v") and "num_global_key_value_heads" in settings:
            sizes["num_key_value_heads"] = size(settings, "num_global_key_value_heads")
        return sizes
    listed, usual = section(settings, "per_layer_config"), {key: settings[key] for key in _SIZES}
    by_layer = {key.lstrip("0") or "0": usual | section(listed, key) for key in listed}
    each = [by_layer.pop(str(layer), usual) for layer in range(layers)]
    wanted = [usual if layer in sliding else each[-1] for layer in range(layers)]
    if by_layer or each != wanted or each[-1].keys() != usual.keys():
        raise BankmlError(
            f"per_layer_config may only set {' and '.join(_SIZES)}, alike for every layer of full_attention"
        )
    return each[-1]


def _read_settings(settings: Settings, config: Config) -> Config:
    head_size, kv_heads = (settings["sliding_sizes"][key] for key in _SIZES)
    if head_size % 2 or head_size < 4:
        raise BankmlError(f"head_dim is {head_size}, but RoPE needs an even size from 4")
    layers, sliding = range(config.layers), layers_of_type(settings, "sliding_attention", config.layers)
    shared = size(settings, "num_kv_shared_layers", 0, least=0)
    if shared and not _can_share(sliding, config.layers - shared):
        raise BankmlError(
            "num_kv_shared_layers must leave sliding_attention and then full_attention to share"
        )
    own, hidden = layers[: config.layers - shared], config.layer_feed_forward[0]
    wide = 2 * hidden if flag(settings, "use_double_wide_mlp") else hidden
    has_experts, rope = flag(settings, "enable_moe_block"), window_rope(settings, config.rope, head_size)
    return replace(
        config,
        feed_forward=tuple(hidden if layer in own else wide for layer in layers),
        kv_heads=tuple(kv_heads if layer in sliding else config.layer_kv_heads[0] for layer in layers),
        window=Window(size(settings, "sliding_window"), sliding, rope, head_size),
        experts=checkpoint_experts(settings, "geglu", used="top_k_experts") if has_experts else None,
        softcap=checkpoint_softcap(settings),
        per_layer_width=_per_layer_width(settings, config),
        shared_kv_layers=shared,
        valueless_layers=frozenset(own if flag(settings, "attention_k_eq_v") else ()) - sliding,
    )


def _per_layer_width(settings: Settings, config: Config) -> int:
    if settings["model_type"].startswith("gemma4_unified"):  # which has no such setting
        return 0
    if width := size(settings, "hidden_size_per_layer_input", least=0):
        require(settings, {"vocab_size_per_layer_input": config.vocabulary})
    return width


def _unused_tensors(config: Config) -> list[str]:
    """The layers that read another's cache were published with keys and values of their own."""
    sharing = range(config.layers - config.shared_kv_layers, config.layers)
    return [f"blk.{layer}.attn_{kind}.weight" for layer in sharing for kind in ("k", "v", "k_norm")]


_CHECKPOINT_NAMES = {
    **GEMMA3.checkpoint_names,
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    **{f"ffn_{kind}_exps": f"experts.{EXPERT}.{kind}_proj" for kind in ("gate", "up", "down")},
}

GEMMA4 = Architecture(
    name="gemma4",
    rope_pairing="halves",
    partial_rope=True,
    head_norms=True,
    scales_embeddings=True,
    block=_block,
    read_header=_read,
    own_keys=_own_keys,
    model_types=("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"),
    other_parts=("vision_tower.", "vision_embedder.", "embed_vision.", "audio_tower.", "embed_audio."),
    checkpoint_names=_CHECKPOINT_NAMES,
    unused_tensors=_unused_tensors,
    usual_settings=_usual_settings,
    read_settings=_read_settings,
    rope_types=("proportional",),
    free_head_size=True,
    suppresses_tokens=True,
    adds_bos=True,
)
