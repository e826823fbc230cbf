"""Qwen3's mixture of experts: its attention, and experts in every block."""

from dataclasses import replace
from typing import TYPE_CHECKING

from bankml.architectures.blocks import Block
from bankml.architectures.experts import expert_keys, read_experts
from bankml.architectures.keys import Keys
from bankml.architectures.qwen3 import QWEN3

if TYPE_CHECKING:
    from bankml.architectures.config import Config


def _block(config: "Config", layer: int, plain: Block) -> Block:
    assert config.experts
    return replace(plain, feed_forward=config.experts)


def _read(keys: Keys, config: "Config") -> "Config":
    return replace(config, experts=read_experts(keys, whole_width=config.layer_feed_forward[0]))


QWEN3MOE = replace(
    QWEN3,
    name="qwen3moe",
    block=_block,
    read_header=_read,
    own_keys=lambda config: expert_keys(config.experts),
)
