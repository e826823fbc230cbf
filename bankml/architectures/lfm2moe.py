"""LFM2's mixture of experts. Its first blocks are dense, and a bias steers the choice of experts."""

from dataclasses import replace
from typing import Any

from bankml.architectures.config import Config
from bankml.architectures.experts import checkpoint_experts, expert_keys, read_experts
from bankml.architectures.keys import Keys
from bankml.architectures.lfm2 import LFM2
from bankml.architectures.record import Corrections
from bankml.architectures.settings import Settings, require, size
from bankml.architectures.storage import EXPERT

_SOFTMAX, _SIGMOID = 1, 2


def _read(keys: Keys, config: Config) -> Config:
    if (gating := keys.count("expert_gating_func")) not in (_SOFTMAX, _SIGMOID):
        raise keys.refusal("expert_gating_func", f"is {gating}, and not 1 (softmax) or 2 (sigmoid)")
    experts = replace(read_experts(keys), is_sigmoid=gating == _SIGMOID, choice_bias=True)
    return replace(config, experts=experts, dense_layers=keys.count("leading_dense_block_count", 0, least=0))


def _own_keys(config: Config) -> dict[str, Any]:
    assert config.experts
    return expert_keys(config.experts) | {
        "leading_dense_block_count": config.dense_layers,
        "expert_gating_func": _SIGMOID if config.experts.is_sigmoid else _SOFTMAX,
    }


def _usual_settings(settings: Settings) -> Settings:
    require(settings, {"use_expert_bias": True, "norm_topk_prob": True, "routed_scaling_factor": 1})
    # Unlike LFM2's, its dense blocks are as wide as `intermediate_size` says.
    own = {key: value for key, value in settings.items() if key != "block_ff_dim"}
    return LFM2.usual_settings(own | {"block_auto_adjust_ff_dim": False})


def _read_settings(settings: Settings, config: Config) -> Config:
    experts = replace(checkpoint_experts(settings), is_sigmoid=True, choice_bias=True)
    dense = size(settings, "num_dense_layers", limit=config.layers, least=0)
    return replace(LFM2.read_settings(settings, config), experts=experts, dense_layers=dense)


_CHECKPOINT_NAMES = {
    **LFM2.checkpoint_names,
    "ffn_gate_inp": "feed_forward.gate",
    "exp_probs_b.bias": "feed_forward.expert_bias",
    "ffn_gate_exps": f"feed_forward.experts.{EXPERT}.w1",
    "ffn_up_exps": f"feed_forward.experts.{EXPERT}.w3",
    "ffn_down_exps": f"feed_forward.experts.{EXPERT}.w2",
}

LFM2MOE = replace(
    LFM2,
    name="lfm2moe",
    read_header=_read,
    own_keys=_own_keys,
    refused_keys={},
    ollama_corrections=lambda *file: Corrections(),
    model_types=("lfm2_moe",),
    checkpoint_names=_CHECKPOINT_NAMES,
    usual_settings=_usual_settings,
    read_settings=_read_settings,
)
