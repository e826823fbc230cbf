"""Qwen3.5, and so Bonsai 2. Three blocks in four have a gated delta layer, and the fourth gated attention."""

from dataclasses import replace
from typing import Any

import numpy as np

from bankml.architectures.blocks import Attention, Block, GatedDelta
from bankml.architectures.config import Config
from bankml.architectures.keys import Keys
from bankml.architectures.record import CHECKPOINT_NAMES, Architecture
from bankml.architectures.settings import Settings, layers_of_type, present, require, size
from bankml.architectures.storage import Storage, kind_of, one_more, swapped
from bankml.architectures.windows import all_but_every
from bankml.errors import BankmlError

_INTERVAL, _LAYERS = "full_attention_interval", "attention.recurrent_layers"
_SECTIONS = "rope.dimension_sections"
_USUAL_INTERVAL = 4


def _block(config: Config, layer: int, plain: Block) -> Block:
    assert config.delta
    assert isinstance(plain.mixer, Attention)
    mixer = config.delta if layer in config.delta_layers else replace(plain.mixer, gated=True)
    return Block(mixer, plain.feed_forward, ffn_norm="post_attention_norm")


def _read(keys: Keys, config: Config) -> Config:
    _refuse_unturned_pairs(keys, config.rope.dims // 2)
    delta = GatedDelta(
        key_heads=keys.count("ssm.group_count"),
        value_heads=keys.count("ssm.time_step_rank"),
        head_size=keys.count("ssm.state_size"),
        taps=keys.count("ssm.conv_kernel", least=2),
    )
    if delta.value_heads % delta.key_heads:
        raise keys.refusal("ssm.group_count", f"must divide the {delta.value_heads} value heads")
    if keys.count("ssm.inner_size") != delta.value_heads * delta.head_size:
        raise keys.refusal("ssm.inner_size", f"must be {delta.value_heads} heads of {delta.head_size}")
    if keys.get(_LAYERS) is None:
        layers = all_but_every(keys.count(_INTERVAL, _USUAL_INTERVAL), config.layers)
    else:
        layers = keys.flagged_layers(_LAYERS, config.layers)
    return replace(config, delta=delta, delta_layers=layers)


def _refuse_unturned_pairs(keys: Keys, pairs: int) -> None:
    """Pairs take turns among time, height and width, which for text are one position. Then RoPE is plain."""
    sections = keys.per_layer(_SECTIONS, 4)
    places = (pair % sum(sections) for pair in range(pairs))
    if not sum(sections) or any(place >= 3 * sections[place % 3] for place in places):
        raise keys.refusal(_SECTIONS, f"is {sections}, which leaves some of the {pairs} pairs no position")


def _own_keys(config: Config) -> dict[str, Any]:
    assert config.delta
    delta, pairs = config.delta, config.rope.dims // 2
    is_usual = config.delta_layers == all_but_every(_USUAL_INTERVAL, config.layers)
    pattern = [layer in config.delta_layers for layer in range(config.layers)]
    return {
        _SECTIONS: [*(len(range(axis, pairs, 3)) for axis in range(3)), 0],
        "ssm.conv_kernel": delta.taps,
        "ssm.state_size": delta.head_size,
        "ssm.group_count": delta.key_heads,
        "ssm.time_step_rank": delta.value_heads,
        "ssm.inner_size": delta.value_heads * delta.head_size,
        **({_INTERVAL: _USUAL_INTERVAL} if is_usual else {_LAYERS: pattern}),
    }


def _usual_settings(settings: Settings) -> Settings:
    present(settings, "head_dim")  # transformers would not derive it from the width
    require(settings, {"attn_output_gate": True})
    if settings.get("output_gate_type") != "silu":  # the same function by another name
        require(settings, {"output_gate_type": "swish"})
    return settings


def _read_settings(settings: Settings, config: Config) -> Config:
    delta = GatedDelta(
        key_heads=size(settings, "linear_num_key_heads"),
        value_heads=size(settings, "linear_num_value_heads"),
        head_size=size(settings, "linear_key_head_dim"),
        taps=size(settings, "linear_conv_kernel_dim", least=2),
    )
    if size(settings, "linear_value_head_dim") != delta.head_size:
        raise BankmlError(f"linear_value_head_dim must equal linear_key_head_dim, {delta.head_size}")
    if delta.value_heads % delta.key_heads:
        raise BankmlError(f"linear_num_key_heads must divide the {delta.value_heads} value heads")
    if "layer_types" in settings:
        layers = layers_of_type(settings, "linear_attention", config.layers)
    else:
        layers = all_but_every(size(settings, _INTERVAL, _USUAL_INTERVAL), config.layers)
    return replace(config, delta=delta, delta_layers=layers)


def _storages(config: Config, tensor: str, usual: Storage) -> list[Storage]:
    """A checkpoint has each key head's value heads together. In GGUF, the key heads take turns."""
    assert config.delta
    delta, kind = config.delta, kind_of(tensor)
    if kind.endswith("_norm") and kind != "ssm_norm":
        return [replace(usual, values=one_more)]
    groups = delta.key_heads, delta.value_heads // delta.key_heads
    if kind in ("ssm_alpha", "ssm_beta", "ssm_dt"):
        return [usual.with_outputs(swapped(*groups))]
    if kind == "ssm_a":
        return [replace(usual, columns=swapped(*groups), values=lambda logs: -np.exp(logs))]
    if kind in ("attn_qkv", "ssm_conv1d"):
        start = 2 * delta.key_heads * delta.head_size  # after Q and K
        return [replace(usual, rows=swapped(*groups, delta.head_size, start))]
    if kind == "attn_gate":
        return [replace(usual, rows=swapped(*groups, delta.head_size))]
    if kind == "ssm_out":
        return [replace(usual, columns=swapped(*groups, delta.head_size))]
    return [usual]


_CHECKPOINT_NAMES = CHECKPOINT_NAMES | {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_a": "linear_attn.A_log",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}

QWEN35 = Architecture(
    name="qwen35",
    rope_pairing="halves",
    partial_rope=True,
    head_norms=True,
    block=_block,
    may_be_rotated=True,
    read_header=_read,
    own_keys=_own_keys,
    model_types=("qwen3_5", "qwen3_5_text"),
    other_parts=("visual.", "mtp."),
    checkpoint_names=_CHECKPOINT_NAMES,
    storages=_storages,
    usual_settings=_usual_settings,
    read_settings=_read_settings,
    default_rotary_factor=0.25,
    free_head_size=True,
    tokenizer_class="Qwen2Tokenizer",
    pre_tokenizer="qwen35",
)
