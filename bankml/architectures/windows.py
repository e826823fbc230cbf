"""The layers that see only the latest tokens, and their header keys and settings."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from bankml.architectures.blocks import Attention, Block
from bankml.architectures.keys import Keys
from bankml.architectures.settings import Settings, layers_of_type, size
from bankml_kernels.ops import Rope

SIZE, PATTERN, BASE = "attention.sliding_window", "attention.sliding_window_pattern", "rope.freq_base_swa"


@dataclass(frozen=True)
class Window:
    size: int
    layers: frozenset[int]
    rope: Rope
    head_size: int


def all_but_every(period: int, layers: int) -> frozenset[int]:
    """The last layer of each period is left out. With a period of 0, none is."""
    return frozenset(layer for layer in range(layers) if not period or (layer + 1) % period)


def read_window(keys: Keys, layers: int, period: int | None, rope: Rope, head_size: int) -> Window:
    """`period` and `rope` hold unless the header gives another pattern, or another base."""
    if isinstance(keys.get(PATTERN), list):
        sliding = keys.flagged_layers(PATTERN, layers)
    else:
        sliding = all_but_every(keys.count(PATTERN, period, least=0), layers)
    if (base := keys.number(BASE, rope.base)) <= 1:
        raise keys.refusal(BASE, f"must be more than 1, not {base}")
    return Window(keys.count(SIZE), sliding, replace(rope, base=base), head_size)


def checkpoint_window(settings: Settings, layers: int, period: int, rope: Rope) -> Window:
    """`period` holds where `layer_types` is left out."""
    is_listed = "layer_types" in settings
    sliding = (
        layers_of_type(settings, "sliding_attention", layers) if is_listed else all_but_every(period, layers)
    )
    return Window(size(settings, "sliding_window"), sliding, rope, rope.dims)


def window_keys(window: Window | None, layers: int) -> Mapping[str, Any]:
    if window is None:
        return {}
    pattern = [layer in window.layers for layer in range(layers)]
    return {SIZE: window.size, PATTERN: pattern, BASE: window.rope.base}


def attention_of(block: Block, window: Window | None, layer: int) -> Attention:
    """A plain block's attention, with the window if this layer has it."""
    assert isinstance(block.mixer, Attention)
    if window is None or layer not in window.layers:
        return block.mixer
    return replace(block.mixer, window=window.size, rope=window.rope, head_size=window.head_size)
