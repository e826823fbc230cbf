"""What a file's header says about the arithmetic. Anything that we would get wrong is refused by name."""

import ctypes
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from bankml.errors import BankmlError
from bankml.gguf import ModelFile
from bankml_kernels.ops import Rope
from bankml_kernels.ops.cache import MAX_HEAD_SIZE
from bankml_kernels.ops.convolution import TAPS

# llama.cpp's converter permutes Llama's Q and K, so that it rotates neighbours.
_ROPE_PAIRINGS = {"llama": "adjacent", "qwen2": "halves", "qwen3": "halves", "lfm2": "halves"}
FREQUENCY_FACTORS = "rope_freqs.weight"

_DESCRIPTIVE_KEYS = {"vocab_size", "rope.scaling.finetuned", "pooling_type"}
# Features that we lack, and the values that turn them off.
_OFF = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.sliding_window": (0,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "rope.scaling.yarn_beta_fast": (32,),
    "rope.scaling.yarn_beta_slow": (1,),
    "tensor_data_layout": ("reference", "Meta AI original pth"),
}


@dataclass(frozen=True)
class Config:
    architecture: str
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    trained_context: int
    rope: Rope
    convolution_layers: frozenset[int]  # the rest attend

    @property
    def normalises_heads(self) -> bool:
        return self.architecture in ("qwen3", "lfm2")


def read_config(file: ModelFile) -> Config:
    if file.architecture not in _ROPE_PAIRINGS:
        raise BankmlError(
            f"cannot run the architecture {file.architecture!r}, only {', '.join(_ROPE_PAIRINGS)}; "
            "`bankml bench` can still measure its matmuls"
        )
    keys = _Keys(file)
    width, heads = keys.count("embedding_length"), keys.count("attention.head_count")
    head_size, context = keys.count("attention.key_length", width // heads), keys.count("context_length")
    for name in "attention.value_length", "rope.dimension_count":
        if keys.count(name, head_size) != head_size:
            raise keys.refusal(name, f"must equal the head size, {head_size}")
    if head_size not in range(4, MAX_HEAD_SIZE + 1, 2):
        raise keys.refusal("attention.key_length", f"must be even and from 4 to {MAX_HEAD_SIZE}")
    convolution_layers = _convolution_layers(keys) if file.architecture == "lfm2" else frozenset[int]()
    config = Config(
        architecture=file.architecture,
        layers=keys.count("block_count"),
        width=width,
        feed_forward=keys.count("feed_forward_length"),
        heads=heads,
        kv_heads=keys.count("attention.head_count_kv", heads),
        head_size=head_size,
        norm_epsilon=keys.number("attention.layer_norm_rms_epsilon"),
        trained_context=context,
        rope=_rope(file, keys, head_size, context),
        convolution_layers=convolution_layers,
    )
    keys.refuse_unread()
    return config


class _Keys:
    """The architecture's own header keys. Each is crossed off as it is read."""

    def __init__(self, file: ModelFile) -> None:
        self._prefix = f"{file.architecture}."
        own = (key for key in file.metadata if key.startswith(self._prefix))
        self._unread = {key.removeprefix(self._prefix): file.metadata[key] for key in own}

    def take(self, name: str, default: Any = None) -> Any:
        value = self._unread.pop(name, default)
        if value is None:
            raise self.refusal(name, "is missing")
        if isinstance(value, list) and len(set(value)) != 1:
            raise self.refusal(name, "differs between layers, which bankml does not implement")
        return value[0] if isinstance(value, list) else value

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

    def drop_zeros(self, name: str) -> frozenset[int]:
        """The layers for which a key is zero. What is left of it is then read as usual."""
        if not isinstance(values := self._unread.get(name), list):
            return frozenset()
        self._unread[name] = [value for value in values if value]
        return frozenset(layer for layer, value in enumerate(values) if not value)

    def refuse_unread(self) -> None:
        for name, value in self._unread.items():
            if name not in _DESCRIPTIVE_KEYS and value not in _OFF.get(name, ()):
                raise self.refusal(name, "may change the arithmetic, and bankml does not implement it")

    def refusal(self, name: str, reason: str) -> BankmlError:
        return BankmlError(f"cannot run this model: the header key {self._prefix + name!r} {reason}")


def _convolution_layers(keys: _Keys) -> frozenset[int]:
    if (taps := keys.count("shortconv.l_cache")) != TAPS:
        raise keys.refusal("shortconv.l_cache", f"is {taps}, and bankml implements only {TAPS}")
    return keys.drop_zeros("attention.head_count_kv")


def _rope(file: ModelFile, keys: _Keys, head_size: int, context: int) -> Rope:
    """In float32, step by step as llama.cpp does it, since the last bit of these reaches every logit."""
    scaling = keys.take("rope.scaling.type", "linear")
    if scaling not in ("none", "linear", "yarn"):
        raise keys.refusal("rope.scaling.type", f"is {scaling!r}, which bankml does not implement")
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
        dims=head_size,
        base=base,
        pairing=_ROPE_PAIRINGS[file.architecture],
        frequency_scale=float(scale),
        ext_factor=float(scaling == "yarn"),
        attn_factor=float(magnitude),
        original_context=int(keys.number("rope.scaling.original_context_length", 0)) or context,
        frequency_factors=_frequency_factors(file, head_size),
    )


def _logf(x: np.float32) -> np.float32:
    """The C library's: NumPy's own differs from it in the last place."""
    logf = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)(("logf", ctypes.CDLL(None)))
    return np.float32(logf(x))


def _frequency_factors(file: ModelFile, head_size: int) -> tuple[float, ...] | None:
    if FREQUENCY_FACTORS not in file.tensors:
        return None
    tensor = file.tensors[FREQUENCY_FACTORS]
    if tensor.shape != (head_size // 2,) or not (tensor.values() > 0).all():
        raise BankmlError(
            f"cannot run this model: {FREQUENCY_FACTORS} must be {head_size // 2} positive numbers"
        )
    return tuple(tensor.values().tolist())
