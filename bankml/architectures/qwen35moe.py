"""Qwen3.5's mixture of experts. Every token also uses one shared expert."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from bankml.architectures.blocks import Dense
from bankml.architectures.experts import expert_keys, read_experts
from bankml.architectures.keys import Keys
from bankml.architectures.qwen35 import QWEN35

if TYPE_CHECKING:
    from bankml.architectures.config import Config

_SHARED = "expert_shared_feed_forward_length"


def _read(keys: Keys, config: "Config") -> "Config":
    usual = config.layer_feed_forward[0]
    experts = replace(read_experts(keys, whole_width=usual), shared=Dense(keys.count(_SHARED, usual or None)))
    return replace(QWEN35.read_header(keys, config), experts=experts)


def _own_keys(config: "Config") -> dict[str, Any]:
    assert config.experts
    assert config.experts.shared
    return {**QWEN35.own_keys(config), **expert_keys(config.experts), _SHARED: config.experts.shared.hidden}


QWEN35MOE = replace(QWEN35, name="qwen35moe", read_header=_read, own_keys=_own_keys)
