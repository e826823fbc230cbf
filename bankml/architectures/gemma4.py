"""Gemma 4: Gemma 3's block, with wider heads where there is no window, and scores that are not scaled.

The small models give each block an embedding of its own, and their last layers read earlier layers' caches.
The large ones take their values from their keys, and may have experts beside the dense feed-forward.
"""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from bankml.architectures.blocks import Block, Dense, DenseAndExperts
from bankml.architectures.experts import expert_keys, read_experts
from bankml.architectures.gemma3 import SOFTCAP, WINDOW_ROPE_BASE
from bankml.architectures.keys import Keys
from bankml.architectures.record import Architecture
from bankml.architectures.windows import attention_of, read_window, sliding_layers, window_keys

if TYPE_CHECKING:
    from bankml.architectures.config import Config

_SHARED, _PER_LAYER = "attention.shared_kv_layers", "embedding_length_per_layer_input"
_KEY, _VALUE, _ROTATED = "attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"
_USUAL_SOFTCAP = 30


def _block(config: "Config", layer: int, plain: Block) -> Block:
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


def _read(keys: Keys, config: "Config") -> "Config":
    head_size, shared = keys.count(_KEY), keys.count(_SHARED, 0, least=0)
    if keys.count(_VALUE) != head_size:
        raise keys.refusal(_VALUE, f"must equal the head size, {head_size}")
    if (dims := keys.count(_ROTATED, config.rope.dims)) not in range(4, head_size + 1, 2):
        raise keys.refusal(_ROTATED, f"must be even and from 4 to the head size, {head_size}")
    sliding, own = sliding_layers(keys, config.layers, None), config.layers - shared
    if shared and (own - 2 not in sliding or own - 1 in sliding):
        raise keys.refusal(_SHARED, "must leave a layer with a window, and then one without, to be shared")
    rope = replace(config.rope, dims=dims, base=WINDOW_ROPE_BASE, frequency_scale=1.0, frequency_factors=None)
    return replace(
        config,
        feed_forward=tuple(keys.per_layer("feed_forward_length", config.layers)),
        window=read_window(keys, sliding, rope, head_size),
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


def _own_keys(config: "Config") -> dict[str, Any]:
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


GEMMA4 = Architecture(
    name="gemma4",
    rope_pairing="halves",
    partial_rope=True,
    head_norms=True,
    scales_embeddings=True,
    block=_block,
    read_header=_read,
    own_keys=_own_keys,
    free_head_size=True,
    adds_bos=True,
)
