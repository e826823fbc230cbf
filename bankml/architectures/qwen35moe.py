"""Qwen3.5's mixture of experts. Every token also uses one shared expert."""

from dataclasses import replace
from typing import Any

from bankml.architectures.blocks import Dense
from bankml.architectures.config import Config
from bankml.architectures.experts import checkpoint_experts, expert_keys, read_experts
from bankml.architectures.keys import Keys
from bankml.architectures.qwen35 import QWEN35
from bankml.architectures.settings import Settings, size
from bankml.architectures.storage import Storage, kind_of

_SHARED = "expert_shared_feed_forward_length"


def _read(keys: Keys, config: Config) -> Config:
    usual = config.layer_feed_forward[0]
    experts = replace(read_experts(keys, whole_width=usual), shared=Dense(keys.count(_SHARED, usual or None)))
    return replace(QWEN35.read_header(keys, config), experts=experts)


def _own_keys(config: Config) -> dict[str, Any]:
    assert config.experts
    assert config.experts.shared
    return {**QWEN35.own_keys(config), **expert_keys(config.experts), _SHARED: config.experts.shared.hidden}


def _usual_settings(settings: Settings) -> Settings:
    shared = size(settings, "shared_expert_intermediate_size")
    return QWEN35.usual_settings(settings) | {"intermediate_size": shared}


def _read_settings(settings: Settings, config: Config) -> Config:
    experts = replace(checkpoint_experts(settings), shared=Dense(config.layer_feed_forward[0]))
    return replace(QWEN35.read_settings(settings, config), experts=experts, feed_forward=0)


def _storages(config: Config, tensor: str, usual: Storage) -> list[Storage]:
    if kind_of(tensor) == "ffn_gate_inp_shexp":
        return [replace(usual, shape=(1, *usual.shape))]
    return list(QWEN35.storages(config, tensor, usual))


_CHECKPOINT_NAMES = {
    **QWEN35.checkpoint_names,
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{kind}_shexp": f"mlp.shared_expert.{kind}_proj" for kind in ("gate", "up", "down")},
}

QWEN35MOE = replace(
    QWEN35,
    name="qwen35moe",
    read_header=_read,
    own_keys=_own_keys,
    model_types=("qwen3_5_moe", "qwen3_5_moe_text"),
    checkpoint_names=_CHECKPOINT_NAMES,
    storages=_storages,
    usual_settings=_usual_settings,
    read_settings=_read_settings,
)
