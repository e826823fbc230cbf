"""One model's sizes, and the GGUF keys and tensors that follow from them."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bankml.architectures.record import Architecture
from bankml_kernels.ops import Rope
from bankml_kernels.ops.convolution import TAPS


@dataclass(frozen=True)
class Config:
    """It is read from a header or from a checkpoint's config.json, or stated for a synthetic model."""

    architecture: Architecture
    layers: int
    width: int
    feed_forward: int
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

    @property
    def layer_kv_heads(self) -> tuple[int, ...]:
        return self.kv_heads if isinstance(self.kv_heads, tuple) else (self.kv_heads,) * self.layers

    @property
    def convolution_layers(self) -> frozenset[int]:
        return frozenset(layer for layer, count in enumerate(self.layer_kv_heads) if not count)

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


def header_keys(config: Config) -> dict[str, Any]:
    """Their order is part of a file's hash, and of how a conversion is recognised."""
    architecture, rope, kv_heads = config.architecture, config.rope, config.kv_heads
    sizes: dict[str, Any] = {
        "block_count": config.layers,
        "context_length": config.trained_context,
        "embedding_length": config.width,
        "feed_forward_length": config.feed_forward,
        "vocab_size": config.vocabulary,
        "attention.head_count": config.heads,
        "attention.head_count_kv": list(kv_heads) if isinstance(kv_heads, tuple) else kv_heads,
        "attention.key_length": config.head_size,
        "attention.value_length": config.head_size,
        "attention.layer_norm_rms_epsilon": config.norm_epsilon,
        "rope.dimension_count": rope.dims,
        "rope.freq_base": rope.base,
        **architecture.fixed_keys,
    }
    if config.rope_scaling != "none":
        sizes |= {"rope.scaling.type": config.rope_scaling, "rope.scaling.factor": 1 / rope.frequency_scale}
    if config.rope_scaling == "yarn":
        sizes["rope.scaling.original_context_length"] = rope.original_context
    if rope.attn_factor != 1:
        sizes["rope.scaling.attn_factor"] = rope.attn_factor
    keys = {f"{architecture.name}.{name}": value for name, value in sizes.items()}
    return {"general.architecture": architecture.name, "general.type": "model", **keys}


def weight_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """Every learnt tensor, in the order in which a token meets them."""
    embedding = (config.vocabulary, config.width)
    shapes: dict[str, tuple[int, ...]] = {"token_embd.weight": embedding}
    for layer, kv_heads in enumerate(config.layer_kv_heads):
        for kind, shape in _block_shapes(config, kv_heads).items():
            shapes[f"blk.{layer}.{kind}.weight"] = shape
            if kind in config.architecture.biased + config.biased:
                shapes[f"blk.{layer}.{kind}.bias"] = shape[:1]
    shapes[f"{config.architecture.last_norm}.weight"] = (config.width,)
    return shapes if config.tied else shapes | {"output.weight": embedding}


def is_kept_as_floats(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) == 1 or name.endswith(".shortconv.conv.weight")


def derived_tensors(config: Config) -> dict[str, np.ndarray]:
    """GGUF has no keys for Llama 3's scaling: it stores what each RoPE frequency is divided by."""
    factors = config.rope.frequency_factors
    return {"rope_freqs.weight": np.array(factors, np.float32)} if factors else {}


def _block_shapes(config: Config, kv_heads: int) -> dict[str, tuple[int, ...]]:
    width, head_size = config.width, config.head_size
    head_norms = ("attn_q_norm", "attn_k_norm") if config.architecture.head_norms else ()
    convolution = {
        "shortconv.in_proj": (3 * width, width),
        "shortconv.conv": (width, TAPS),
        "shortconv.out_proj": (width, width),
    }
    attention = {
        "attn_q": (config.heads * head_size, width),
        "attn_k": (kv_heads * head_size, width),
        "attn_v": (kv_heads * head_size, width),
        **dict.fromkeys(head_norms, (head_size,)),
        "attn_output": (width, config.heads * head_size),
    }
    return {
        "attn_norm": (width,),
        **(attention if kv_heads else convolution),
        "ffn_norm": (width,),
        "ffn_gate": (config.feed_forward, width),
        "ffn_up": (config.feed_forward, width),
        "ffn_down": (width, config.feed_forward),
    }
