"""What a file's header says about the arithmetic.

It reads the keys that llama.cpp's loader reads for the architecture, and like it ignores any other.
"""

import ctypes
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bankml.errors import BankmlError
from bankml.gguf import ModelFile
from bankml.gguf.header import aligned
from bankml_kernels.ops import Rope
from bankml_kernels.ops.cache import MAX_HEAD_SIZE
from bankml_kernels.ops.convolution import TAPS

# llama.cpp's converter permutes Llama's Q and K, so that it rotates neighbours.
_ROPE_PAIRINGS = {"llama": "adjacent", "qwen2": "halves", "qwen3": "halves", "lfm2": "halves"}
_FREQUENCY_FACTORS = ("rope_freqs.weight",)
_LONGROPE_FACTORS = "rope_factors_short.weight", "rope_factors_long.weight"
_CONTEXT_MULTIPLE = 256  # llama.cpp rounds a context up to this


@dataclass(frozen=True)
class Config:
    architecture: str
    layers: int
    width: int
    feed_forward: int
    heads: int
    layer_kv_heads: tuple[int, ...]  # zero where a convolution stands for attention
    head_size: int
    norm_epsilon: float
    trained_context: int
    rope: Rope
    has_long_factors: bool
    rope_tensors: tuple[str, ...]  # those that the file may have, and that `rope` accounts for

    def same_rope_context(self, cells: int) -> int:
        """A context of at least `cells` in which llama.cpp takes the LongRoPE factors that we did."""
        return max(cells, self.rope.original_context + 1) if self.has_long_factors else cells

    @property
    def convolution_layers(self) -> frozenset[int]:
        return frozenset(layer for layer, count in enumerate(self.layer_kv_heads) if not count)

    @property
    def normalises_heads(self) -> bool:
        return self.architecture in ("qwen3", "lfm2")


def read_config(file: ModelFile, context: int | None = None) -> Config:
    """`context`, by default the trained one, chooses between LongRoPE's two sets of factors."""
    if file.architecture not in _ROPE_PAIRINGS:
        raise BankmlError(
            f"cannot run the architecture {file.architecture!r}, only {', '.join(_ROPE_PAIRINGS)}; "
            "`bankml bench` can still measure its matmuls"
        )
    keys = _Keys(file)
    _refuse_what_we_lack(keys, file.architecture)
    width, heads = keys.count("embedding_length"), keys.count("attention.head_count")
    head_size, trained = keys.count("attention.key_length", width // heads), keys.count("context_length")
    if keys.count("attention.value_length", head_size) != head_size:
        raise keys.refusal("attention.value_length", f"must equal the head size, {head_size}")
    if head_size not in range(4, MAX_HEAD_SIZE + 1, 2):
        raise keys.refusal("attention.key_length", f"must be even and from 4 to {MAX_HEAD_SIZE}")
    # The last blocks may be for speculative decoding alone.
    if (layers := keys.count("block_count") - int(keys.number("nextn_predict_layers", 0))) < 1:
        raise keys.refusal("nextn_predict_layers", "leaves no layer to run")
    kv_heads = tuple(keys.per_layer("attention.head_count_kv", layers, heads))
    if file.architecture != "lfm2" and not all(kv_heads):
        raise keys.refusal("attention.head_count_kv", "is zero for a layer, which only LFM2 allows")
    if any(count and heads % count for count in kv_heads):
        raise keys.refusal("attention.head_count_kv", f"must divide the {heads} heads")
    rope = _rope(keys, file.architecture, head_size, trained)
    names = _LONGROPE_FACTORS if keys.take("rope.scaling.type", "") == "longrope" else _FREQUENCY_FACTORS
    is_long = aligned(context or trained, _CONTEXT_MULTIPLE) > rope.original_context
    return Config(
        architecture=file.architecture,
        layers=layers,
        width=width,
        feed_forward=keys.count("feed_forward_length"),
        heads=heads,
        layer_kv_heads=kv_heads,
        head_size=head_size,
        norm_epsilon=keys.number("attention.layer_norm_rms_epsilon"),
        trained_context=trained,
        rope=replace(
            rope, frequency_factors=_frequency_factors(file, names[-1 if is_long else 0], rope.dims)
        ),
        has_long_factors=is_long and names == _LONGROPE_FACTORS,
        rope_tensors=names,
    )


class _Keys:
    """The architecture's own header keys."""

    def __init__(self, file: ModelFile) -> None:
        self._prefix, self._metadata = f"{file.architecture}.", file.metadata

    def take(self, name: str, default: Any = None) -> Any:
        """Of a value for each layer, llama.cpp sizes every layer by the first."""
        value = self._metadata.get(self._prefix + name, default)
        if value is None or value == []:
            raise self.refusal(name, "is missing")
        return value[0] if isinstance(value, list) else value

    def per_layer(self, name: str, layers: int, default: int) -> list[int]:
        """The guard has checked the type and the length."""
        value = self._metadata.get(self._prefix + name, default)
        return value[:layers] if isinstance(value, list) else [value] * layers

    def count(self, name: str, default: int | None = None) -> int:
        value = self.take(name, default)
        if type(value) is not int or value < 1:
            raise self.refusal(name, f"must be a positive integer, not {value!r}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.take(name, default)
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise self.refusal(name, f"must be a finite number that is not negative, not {value!r}")
        return float(value)

    def refusal(self, name: str, reason: str) -> BankmlError:
        return BankmlError(f"cannot run this model: the header key {self._prefix + name!r} {reason}")


def _refuse_what_we_lack(keys: _Keys, architecture: str) -> None:
    if keys.number("expert_count", 0):
        raise keys.refusal("expert_count", "asks for a mixture of experts, which bankml does not implement")
    if not keys.take("attention.causal", True):
        raise keys.refusal("attention.causal", "is false, as in an encoder, and bankml runs only decoders")
    if architecture == "lfm2":  # llama.cpp gives the others no window, whatever their headers say
        if keys.number("attention.sliding_window", 0):
            raise keys.refusal(
                "attention.sliding_window", "asks for a window, which bankml does not implement"
            )
        if (taps := keys.count("shortconv.l_cache")) != TAPS:
            raise keys.refusal("shortconv.l_cache", f"is {taps}, and bankml implements only {TAPS}")


def _rope(keys: _Keys, architecture: str, head_size: int, context: int) -> Rope:
    """In float32, step by step as llama.cpp does it, since the last bit of these reaches every logit."""
    dims = keys.count("rope.dimension_count", head_size)
    if architecture != "lfm2" and dims != head_size:
        raise keys.refusal("rope.dimension_count", f"must equal the head size, {head_size}")
    if dims not in range(4, head_size + 1, 2):
        raise keys.refusal("rope.dimension_count", f"must be even and from 4 to the head size, {head_size}")
    scaling = keys.take("rope.scaling.type", "linear")
    if scaling not in ("none", "linear", "yarn", "longrope"):
        raise keys.refusal("rope.scaling.type", f"is {scaling!r}, and not none, linear, yarn or longrope")
    if (base := keys.number("rope.freq_base", 10000.0)) <= 1:
        raise keys.refusal("rope.freq_base", f"must be more than 1, not {base}")
    one, stretch = np.float32(1), keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0.0))
    if stretch and not 1e-6 <= stretch <= 1e6:
        raise keys.refusal("rope.scaling.factor", f"must be from 1e-6 to 1e6, not {stretch:.3g}")
    scale = one if scaling == "none" or not stretch else one / np.float32(stretch)
    magnitude = np.float32(keys.number("rope.scaling.attn_factor", 1.0))
    if scaling == "yarn":
        # llama.cpp applies YaRN's growth here and then cancels it, for ggml to apply. That may not give 1.
        growth = one + np.float32(0.1) * _logf(one / scale)
        magnitude *= (growth if scale < 1 else one) * (one / growth)
    return Rope(
        dims=dims,
        base=base,
        pairing=_ROPE_PAIRINGS[architecture],
        frequency_scale=float(scale),
        ext_factor=float(scaling == "yarn"),
        attn_factor=float(magnitude),
        original_context=int(keys.number("rope.scaling.original_context_length", 0)) or context,
    )


def _logf(x: np.float32) -> np.float32:
    """The C library's: NumPy's own differs from it in the last place."""
    logf = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)(("logf", ctypes.CDLL(None)))
    return np.float32(logf(x))


def _frequency_factors(file: ModelFile, name: str, dims: int) -> tuple[float, ...] | None:
    if name not in file.tensors:
        return None
    tensor = file.tensors[name]
    if tensor.shape != (dims // 2,) or not (tensor.values() > 0).all():
        raise BankmlError(f"cannot run this model: {name} must be {dims // 2} positive numbers")
    return tuple(tensor.values().tolist())
