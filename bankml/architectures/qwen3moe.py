"""Qwen3's mixture of experts: its attention, and experts in every block."""

from dataclasses import replace

from bankml.architectures.config import Config
from bankml.architectures.experts import checkpoint_experts, expert_keys, read_experts
from bankml.architectures.keys import Keys
from bankml.architectures.qwen3 import QWEN3
from bankml.architectures.settings import Settings, present, require


def _read(keys: Keys, config: Config) -> Config:
    return replace(config, experts=read_experts(keys, whole_width=config.layer_feed_forward[0]))


def _usual_settings(settings: Settings) -> Settings:
    present(settings, "norm_topk_prob")  # transformers would take it as false
    require(settings, {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []})
    return settings


QWEN3MOE = replace(
    QWEN3,
    name="qwen3moe",
    read_header=_read,
    own_keys=lambda config: expert_keys(config.experts),
    model_types=("qwen3_moe",),
    usual_settings=_usual_settings,
    read_settings=lambda settings, config: replace(config, experts=checkpoint_experts(settings)),
)
