"""Qwen3.5, and so Bonsai 2. Three blocks in four have a gated delta layer, and the fourth gated attention."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from bankml.architectures.blocks import Attention, Block, GatedDelta
from bankml.architectures.keys import Keys
from bankml.architectures.record import Architecture
from bankml.architectures.windows import all_but_every

if TYPE_CHECKING:
    from bankml.architectures.config import Config

_INTERVAL, _LAYERS, _SECTIONS = (
    "full_attention_interval",
    "attention.recurrent_layers",
    "rope.dimension_sections",
)
_USUAL_INTERVAL = 4


def _block(config: "Config", layer: int, plain: Block) -> Block:
    assert config.delta
    assert isinstance(plain.mixer, Attention)
    mixer = config.delta if layer in config.delta_layers else replace(plain.mixer, gated=True)
    return Block(mixer, config.experts or plain.feed_forward, ffn_norm="post_attention_norm")


def _read(keys: Keys, config: "Config") -> "Config":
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
        layers = frozenset(layer for layer, own in enumerate(keys.per_layer(_LAYERS, config.layers)) if own)
    return replace(config, delta=delta, delta_layers=layers)


def _refuse_unturned_pairs(keys: Keys, pairs: int) -> None:
    """Pairs take turns among time, height and width, which for text are one position. Then RoPE is plain."""
    sections = keys.per_layer(_SECTIONS, 4)
    places = (pair % sum(sections) for pair in range(pairs))
    if not sum(sections) or any(place >= 3 * sections[place % 3] for place in places):
        raise keys.refusal(_SECTIONS, f"is {sections}, which leaves some of the {pairs} pairs no position")


def _own_keys(config: "Config") -> dict[str, Any]:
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


QWEN35 = Architecture(
    name="qwen35",
    rope_pairing="halves",
    partial_rope=True,
    head_norms=True,
    block=_block,
    may_be_rotated=True,
    read_header=_read,
    own_keys=_own_keys,
    free_head_size=True,
    tokenizer_class="Qwen2Tokenizer",
    pre_tokenizer="qwen35",
)
