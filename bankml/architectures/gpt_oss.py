"""gpt-oss. Every other layer has a window, all have sinks, and its experts have biases and a clamped gate."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from bankml.architectures.blocks import Block
from bankml.architectures.experts import expert_keys, read_experts
from bankml.architectures.keys import Keys
from bankml.architectures.record import QKV, Architecture
from bankml.architectures.windows import attention_of, read_window, sliding_layers, window_keys

if TYPE_CHECKING:
    from bankml.architectures.config import Config

_PERIOD = 2


def _block(config: "Config", layer: int, plain: Block) -> Block:
    assert config.experts
    attention = replace(attention_of(plain, config.window, layer), sinks=True)
    return Block(attention, config.experts, ffn_norm="post_attention_norm")


def _read(keys: Keys, config: "Config") -> "Config":
    window = read_window(keys, sliding_layers(keys, config.layers, _PERIOD), config.rope, config.head_size)
    return replace(config, window=window, experts=replace(read_experts(keys, "swiglu_oai"), biased=True))


def _own_keys(config: "Config") -> dict[str, Any]:
    return {**window_keys(config.window, config.layers), **expert_keys(config.experts)}


GPT_OSS = Architecture(
    name="gpt-oss",
    rope_pairing="halves",
    biased=(*QKV, "attn_output"),
    block=_block,
    read_header=_read,
    own_keys=_own_keys,
    free_head_size=True,
    pre_tokenizer="gpt-4o",
)
