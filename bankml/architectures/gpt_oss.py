"""gpt-oss. Every other layer has a window, all have sinks, and its experts have biases and a clamped gate."""

from dataclasses import replace
from typing import Any

from bankml.architectures.blocks import Block
from bankml.architectures.config import Config
from bankml.architectures.experts import checkpoint_experts, expert_keys, read_experts
from bankml.architectures.keys import Keys
from bankml.architectures.record import CHECKPOINT_NAMES, QKV, Architecture
from bankml.architectures.settings import Settings, present, require, section
from bankml.architectures.storage import Storage, kind_of
from bankml.architectures.windows import attention_of, checkpoint_window, read_window, window_keys

_PERIOD = 2
_PLACES = {"ffn_gate_exps": 0, "ffn_up_exps": 1}  # in a checkpoint, their rows alternate


def _block(config: Config, layer: int, plain: Block) -> Block:
    attention = replace(attention_of(plain, config.window, layer), sinks=True)
    return Block(attention, plain.feed_forward, ffn_norm="post_attention_norm")


def _read(keys: Keys, config: Config) -> Config:
    window = read_window(keys, config.layers, _PERIOD, config.rope, config.head_size)
    return replace(config, window=window, experts=replace(read_experts(keys, "swiglu_oai"), biased=True))


def _own_keys(config: Config) -> dict[str, Any]:
    return {**window_keys(config.window, config.layers), **expert_keys(config.experts)}


def _usual_settings(settings: Settings) -> Settings:
    require(settings, {"swiglu_limit": 7, "swiglu_alpha": 1.702, "attention_bias": True})
    present(settings, "head_dim")  # transformers would not derive it from the width
    if "rope_scaling" not in settings:
        present(settings, "rope_parameters")  # transformers would take YaRN for granted
    usual = dict(settings)
    if section(settings, "quantization_config").get("quant_method") == "mxfp4":
        del usual["quantization_config"]
    # It is published with the ends of YaRN's ramp unrounded. llama.cpp takes that, and rounds them anyway.
    for key in {"rope_parameters", "rope_scaling"} & settings.keys():
        usual[key] = {name: value for name, value in section(settings, key).items() if name != "truncate"}
    return usual


def _read_settings(settings: Settings, config: Config) -> Config:
    experts = replace(checkpoint_experts(settings, "swiglu_oai", hidden="intermediate_size"), biased=True)
    return replace(
        config, experts=experts, window=checkpoint_window(settings, config.layers, _PERIOD, config.rope)
    )


def _storages(config: Config, tensor: str, usual: Storage) -> list[Storage]:
    """The experts are stacked: in MXFP4, or as floats with each matrix transposed."""
    if not (kind := kind_of(tensor)).endswith("_exps"):
        return [usual]
    count, rows, *cols = usual.shape
    own = None
    if kind in _PLACES:
        rows, own = 2 * rows, lambda row: 2 * row + _PLACES[kind]
    if tensor.endswith(".bias"):
        return [Storage(usual.name.replace(".bias", "_bias"), (count, rows), columns=own)]
    name = usual.name.removesuffix(".weight")
    return [
        Storage(name, (count, rows, *cols), rows=own, is_mxfp4=True),
        Storage(name, (count, *cols, rows), rows=own, transposed=True),
    ]


_CHECKPOINT_NAMES = CHECKPOINT_NAMES | {
    "attn_sinks.weight": "self_attn.sinks",
    "ffn_gate_inp": "mlp.router",
    **dict.fromkeys(_PLACES, "mlp.experts.gate_up_proj"),
    "ffn_down_exps": "mlp.experts.down_proj",
}

GPT_OSS = Architecture(
    name="gpt-oss",
    rope_pairing="halves",
    biased=(*QKV, "attn_output"),
    block=_block,
    read_header=_read,
    own_keys=_own_keys,
    model_types=("gpt_oss",),
    checkpoint_names=_CHECKPOINT_NAMES,
    storages=_storages,
    usual_settings=_usual_settings,
    read_settings=_read_settings,
    default_rope_base=150000,
    free_head_size=True,
    pre_tokenizer="gpt-4o",
)
