"""The sizes of a Llama, Qwen or LFM2 decoder, and the GGUF keys and tensors that follow from them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from bankml.gguf.quants import Floats

QKV = ("attn_q", "attn_k", "attn_v")
CONVOLUTION_TAPS = 3


@dataclass(frozen=True)
class Rope:
    base: float
    scaling: str = "default"  # or "linear", "yarn", "llama3"
    factor: float = 1.0
    original_context: int = 0
    attention_gain: float = 1.0  # YaRN: on top of the gain that the factor implies
    low_turns: float = 1.0  # llama3: a pair that turns fewer times over the original context is fully slowed
    high_turns: float = 4.0  # and one that turns more often is left alone


@dataclass(frozen=True)
class Geometry:
    architecture: str
    layers: int
    hidden: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    rope: Rope
    tied: bool
    norm_epsilon: float = 1e-6
    biased: tuple[str, ...] = ()  # the projections that have a bias
    convolution_layers: frozenset[int] = frozenset()  # the rest attend

    @property
    def last_norm(self) -> str:
        return last_norm(self.architecture)


def last_norm(architecture: str) -> str:
    """LFM2's has the name of a first norm."""
    return "token_embd_norm" if architecture == "lfm2" else "output_norm"


def geometry_metadata(geometry: Geometry) -> dict[str, Any]:
    rope = geometry.rope
    sizes: dict[str, Any] = {
        "block_count": geometry.layers,
        "context_length": geometry.context,
        "embedding_length": geometry.hidden,
        "feed_forward_length": geometry.feed_forward,
        "vocab_size": geometry.vocabulary,
        "attention.head_count": geometry.heads,
        "attention.head_count_kv": geometry.kv_heads,
        "attention.key_length": geometry.head_size,
        "attention.value_length": geometry.head_size,
        "attention.layer_norm_rms_epsilon": geometry.norm_epsilon,
        "rope.dimension_count": geometry.head_size,
        "rope.freq_base": rope.base,
    }
    if geometry.architecture == "lfm2":
        kv_heads = [
            geometry.kv_heads * (n not in geometry.convolution_layers) for n in range(geometry.layers)
        ]
        sizes |= {"attention.head_count_kv": kv_heads, "shortconv.l_cache": CONVOLUTION_TAPS}
    if rope.scaling in ("linear", "yarn"):
        sizes |= {"rope.scaling.type": rope.scaling, "rope.scaling.factor": rope.factor}
    if rope.scaling == "yarn":
        sizes["rope.scaling.original_context_length"] = rope.original_context
    if rope.attention_gain != 1:
        sizes["rope.scaling.attn_factor"] = rope.attention_gain
    keys = {f"{geometry.architecture}.{name}": value for name, value in sizes.items()}
    return {"general.architecture": geometry.architecture, "general.type": "model", **keys}


def weight_shapes(geometry: Geometry) -> dict[str, tuple[int, ...]]:
    """Every learnt tensor, in the order in which a token meets them."""
    embedding = (geometry.vocabulary, geometry.hidden)
    shapes: dict[str, tuple[int, ...]] = {"token_embd.weight": embedding}
    for layer in range(geometry.layers):
        for kind, shape in _layer_shapes(geometry, layer).items():
            shapes[f"blk.{layer}.{kind}.weight"] = shape
            if kind in geometry.biased:
                shapes[f"blk.{layer}.{kind}.bias"] = shape[:1]
    shapes[f"{geometry.last_norm}.weight"] = (geometry.hidden,)
    return shapes if geometry.tied else shapes | {"output.weight": embedding}


def is_kept_as_floats(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) == 1 or name.endswith(".shortconv.conv.weight")


def derived_tensors(geometry: Geometry) -> dict[str, Floats]:
    """GGUF has no keys for Llama 3's scaling: it stores what each RoPE frequency is divided by."""
    rope = geometry.rope
    if rope.scaling != "llama3":
        return {}
    frequencies = rope.base ** -(np.arange(0, geometry.head_size, 2) / geometry.head_size)
    turns = rope.original_context * frequencies / math.tau
    kept = np.interp(turns, [rope.low_turns, rope.high_turns], [0, 1])
    return {"rope_freqs.weight": (1 / (kept + (1 - kept) / rope.factor)).astype(np.float32)}


def _layer_shapes(geometry: Geometry, layer: int) -> dict[str, tuple[int, ...]]:
    hidden, head_size = geometry.hidden, geometry.head_size
    head_norms = ("attn_q_norm", "attn_k_norm") if geometry.architecture in ("qwen3", "lfm2") else ()
    convolution = {
        "shortconv.in_proj": (3 * hidden, hidden),
        "shortconv.conv": (hidden, CONVOLUTION_TAPS),
        "shortconv.out_proj": (hidden, hidden),
    }
    attention = {
        "attn_q": (geometry.heads * head_size, hidden),
        "attn_k": (geometry.kv_heads * head_size, hidden),
        "attn_v": (geometry.kv_heads * head_size, hidden),
        **dict.fromkeys(head_norms, (head_size,)),
        "attn_output": (hidden, geometry.heads * head_size),
    }
    return {
        "attn_norm": (hidden,),
        **(convolution if layer in geometry.convolution_layers else attention),
        "ffn_norm": (hidden,),
        "ffn_gate": (geometry.feed_forward, hidden),
        "ffn_up": (geometry.feed_forward, hidden),
        "ffn_down": (hidden, geometry.feed_forward),
    }
