"""One model's sizes, and the GGUF keys and tensors that follow from them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bankml.architectures.blocks import Attention, Block, Dense, Experts, GatedDelta, ShortConvolution
from bankml.architectures.record import Architecture
from bankml.architectures.rotation import Rotation, rotation_keys
from bankml.architectures.windows import Window
from bankml_kernels.ops import Rope

_FLOATS = ".bias", ".shortconv.conv.weight", ".ssm_conv1d.weight", ".ffn_gate_inp.weight"
_UNTURNED = 1e30  # as a RoPE factor


@dataclass(frozen=True)
class Config:
    """It is read from a header or from a checkpoint's config.json, or stated for a synthetic model."""

    architecture: Architecture
    layers: int
    width: int
    feed_forward: int | tuple[int, ...]  # for every layer or for each
    heads: int
    kv_heads: int | tuple[int, ...]  # for every layer or for each; zero where a convolution stands
    head_size: int
    vocabulary: int
    trained_context: int
    rope: Rope
    tied: bool
    rope_scaling: str = "none"  # GGUF's name: or "linear", "yarn", "longrope"
    norm_epsilon: float = 1e-6
    biased: tuple[str, ...] = ()  # projections whose bias is written, beside the architecture's own
    has_long_factors: bool = False
    draft_layers: int = 0  # after the others, for speculative decoding. They do not run.
    rotation: Rotation | None = None
    softcap: float = 0.0  # of the logits
    experts: Experts | None = None
    dense_layers: int = 0  # before the first that has experts

    # For the architecture's own `block` to read
    delta: GatedDelta | None = None
    delta_layers: frozenset[int] = frozenset()
    window: Window | None = None
    per_layer_width: int = 0
    shared_kv_layers: int = 0  # the last ones, which read earlier layers' caches
    valueless_layers: frozenset[int] = frozenset()  # whose keys serve as values

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        return tuple(
            self.architecture.block(self, layer, self._plain_block(layer)) for layer in range(self.layers)
        )

    def _plain_block(self, layer: int) -> Block:
        attention = Attention(
            heads=self.heads,
            kv_heads=self.layer_kv_heads[layer],
            head_size=self.head_size,
            rope=self.rope if self.architecture.has_rope(layer) else None,
            head_norms=self.architecture.head_norms,
        )
        mixer = attention if attention.kv_heads else ShortConvolution()
        experts = self.experts if layer >= self.dense_layers else None
        return Block(mixer, experts or Dense(self.layer_feed_forward[layer]))

    @property
    def ropes(self) -> list[Rope]:
        return list(dict.fromkeys([self.rope, *([self.window.rope] if self.window else [])]))

    @property
    def embedding_scale(self) -> float:
        return math.sqrt(self.width) if self.architecture.scales_embeddings else 1.0

    @property
    def layer_feed_forward(self) -> tuple[int, ...]:
        return (
            self.feed_forward if isinstance(self.feed_forward, tuple) else (self.feed_forward,) * self.layers
        )

    @property
    def layer_kv_heads(self) -> tuple[int, ...]:
        return self.kv_heads if isinstance(self.kv_heads, tuple) else (self.kv_heads,) * self.layers

    @property
    def rewinds_freely(self) -> bool:
        """Whether every layer keeps every token, so that a session can go back to any of them."""
        return all(isinstance(block.mixer, Attention) and not block.mixer.window for block in self.blocks)

    def same_rope_context(self, cells: int) -> int:
        """A context of at least `cells` in which llama.cpp takes the LongRoPE factors that we did."""
        return max(cells, self.rope.original_context + 1) if self.has_long_factors else cells


def with_yarn(rope: Rope, factor: float, original_context: int, gain: float = 1.0) -> Rope:
    """`gain` is on top of the one that the factor implies."""
    return replace(
        rope, frequency_scale=1 / factor, ext_factor=1.0, attn_factor=gain, original_context=original_context
    )


def with_llama3_scaling(
    rope: Rope, factor: float, original_context: int, low_turns: float = 1.0, high_turns: float = 4.0
) -> Rope:
    """Over the original context, a pair below `low_turns` is fully slowed, and one above `high_turns` not."""
    frequencies = rope.base ** -(np.arange(0, rope.dims, 2) / rope.dims)
    kept = np.interp(original_context * frequencies / math.tau, [low_turns, high_turns], [0, 1])
    return replace(rope, frequency_factors=tuple(1 / (kept + (1 - kept) / factor)))


def with_proportion(rope: Rope, share: float) -> Rope:
    """Only that share of the pairs turns, the fastest ones. GGUF says so by slowing the others to a halt."""
    turning = int(share * rope.dims // 2)
    return replace(rope, frequency_factors=(1.0,) * turning + (_UNTURNED,) * (rope.dims // 2 - turning))


def header_keys(config: Config) -> dict[str, Any]:
    """Their order is part of a file's hash, and of how a conversion is recognised."""
    architecture, rope = config.architecture, config.rope
    sizes: dict[str, Any] = {
        "block_count": config.layers,
        "context_length": config.trained_context,
        "embedding_length": config.width,
        "feed_forward_length": config.feed_forward,
        "vocab_size": config.vocabulary,
        "attention.head_count": config.heads,
        "attention.head_count_kv": config.kv_heads,
        "attention.key_length": config.head_size,
        "attention.value_length": config.head_size,
        "attention.layer_norm_rms_epsilon": config.norm_epsilon,
        "rope.dimension_count": rope.dims,
        "rope.freq_base": rope.base,
        **architecture.fixed_keys,
        **architecture.own_keys(config),
    }
    if config.rope_scaling != "none":
        sizes |= {"rope.scaling.type": config.rope_scaling, "rope.scaling.factor": 1 / rope.frequency_scale}
    if config.rope_scaling == "yarn":
        sizes["rope.scaling.original_context_length"] = rope.original_context
    if rope.attn_factor != 1:
        sizes["rope.scaling.attn_factor"] = rope.attn_factor
    keys = {
        f"{architecture.name}.{name}": list(value) if isinstance(value, tuple) else value
        for name, value in sizes.items()
    }
    return {
        "general.architecture": architecture.name,
        "general.type": "model",
        **keys,
        **rotation_keys(config.rotation),
    }


def weight_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """Every learnt tensor, in the order in which a token meets them."""
    embedding = (config.vocabulary, config.width)
    shapes: dict[str, tuple[int, ...]] = {"token_embd.weight": embedding}
    if own := config.per_layer_width:
        shapes["per_layer_token_embd.weight"] = config.vocabulary, config.layers * own
        shapes["per_layer_model_proj.weight"] = config.layers * own, config.width
        shapes["per_layer_proj_norm.weight"] = (own,)
    for layer, block in enumerate(config.blocks):
        for name, shape in block.tensors(config.width).items():
            shapes[f"blk.{layer}.{name}"] = shape
            if (kind := name.removesuffix(".weight")) in config.architecture.biased + config.biased:
                shapes[f"blk.{layer}.{kind}.bias"] = shape[:1]
    shapes[f"{config.architecture.last_norm}.weight"] = (config.width,)
    return shapes if config.tied else shapes | {"output.weight": embedding}


def is_kept_as_floats(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) == 1 or name.endswith(_FLOATS)


def derived_tensors(config: Config) -> dict[str, np.ndarray]:
    """GGUF has no keys for Llama 3's scaling: it stores what each RoPE frequency is divided by."""
    factors = config.rope.frequency_factors
    return {"rope_freqs.weight": np.array(factors, np.float32)} if factors else {}
