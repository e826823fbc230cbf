"""Gemma 3. Five layers in six have a window and a RoPE of their own, and each half has a second norm."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from bankml.architectures.blocks import Block, Dense
from bankml.architectures.keys import Keys
from bankml.architectures.record import Architecture
from bankml.architectures.windows import SIZE, attention_of, read_window, sliding_layers, window_keys

if TYPE_CHECKING:
    from bankml.architectures.config import Config

SOFTCAP, WINDOW_ROPE_BASE = "final_logit_softcapping", 10000.0
_PERIOD = 6
_LAYERS_OF_27B = 62  # GGUF has no key for the scale of its scores, so llama.cpp goes by this


def _block(config: "Config", layer: int, plain: Block) -> Block:
    attention = attention_of(plain, config.window, layer)
    if config.layers == _LAYERS_OF_27B:
        attention = replace(
            attention, query_gain=math.sqrt(config.head_size / (config.width // config.heads))
        )
    return Block(attention, Dense(config.layer_feed_forward[layer], "geglu"), post_norms=True)


def _read(keys: Keys, config: "Config") -> "Config":
    config = replace(config, softcap=keys.number(SOFTCAP, 0))
    if not keys.count(SIZE, 0, least=0):
        return config
    rope = replace(config.rope, base=WINDOW_ROPE_BASE, frequency_scale=1.0)
    layers = sliding_layers(keys, config.layers, _PERIOD)
    return replace(config, window=read_window(keys, layers, rope, config.head_size))


def _own_keys(config: "Config") -> dict[str, Any]:
    return {**window_keys(config.window, config.layers), SOFTCAP: float(config.softcap)}


GEMMA3 = Architecture(
    name="gemma3",
    rope_pairing="halves",
    head_norms=True,
    scales_embeddings=True,
    block=_block,
    read_header=_read,
    own_keys=_own_keys,
    free_head_size=True,
    adds_bos=True,
)
