"""LFM2's mixture of experts. Its first blocks are dense, and a bias steers the choice of experts."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from bankml.architectures.blocks import Block
from bankml.architectures.experts import expert_keys, read_experts
from bankml.architectures.keys import Keys
from bankml.architectures.lfm2 import LFM2
from bankml.architectures.record import Corrections

if TYPE_CHECKING:
    from bankml.architectures.config import Config

_SOFTMAX, _SIGMOID = 1, 2


def _block(config: "Config", layer: int, plain: Block) -> Block:
    assert config.experts
    return plain if layer < config.dense_layers else replace(plain, feed_forward=config.experts)


def _read(keys: Keys, config: "Config") -> "Config":
    if (gating := keys.count("expert_gating_func")) not in (_SOFTMAX, _SIGMOID):
        raise keys.refusal("expert_gating_func", f"is {gating}, and not 1 (softmax) or 2 (sigmoid)")
    experts = replace(read_experts(keys), is_sigmoid=gating == _SIGMOID, choice_bias=True)
    return replace(config, experts=experts, dense_layers=keys.count("leading_dense_block_count", 0, least=0))


def _own_keys(config: "Config") -> dict[str, Any]:
    assert config.experts
    return expert_keys(config.experts) | {
        "leading_dense_block_count": config.dense_layers,
        "expert_gating_func": _SIGMOID if config.experts.is_sigmoid else _SOFTMAX,
    }


LFM2MOE = replace(
    LFM2,
    name="lfm2moe",
    block=_block,
    read_header=_read,
    own_keys=_own_keys,
    refused_keys={},
    ollama_corrections=lambda *file: Corrections(),
)
