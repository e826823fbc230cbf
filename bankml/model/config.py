"""What a file's header says about the arithmetic.

It reads the keys that llama.cpp's loader reads for the architecture, and like it ignores any other.
"""

import ctypes
from dataclasses import replace

import numpy as np

from bankml.architectures import ARCHITECTURES, Architecture
from bankml.architectures.blocks import Attention, Dense
from bankml.architectures.config import Config
from bankml.architectures.keys import Keys
from bankml.architectures.rotation import EMBEDDINGS, read_rotation
from bankml.errors import BankmlError, UnknownArchitectureError
from bankml.gguf import ModelFile
from bankml.gguf.header import aligned
from bankml_kernels.ops import Rope
from bankml_kernels.ops.cache import MAX_HEAD_SIZE

_FREQUENCY_FACTORS = ("rope_freqs.weight",)
_LONGROPE_FACTORS = "rope_factors_short.weight", "rope_factors_long.weight"
_CONTEXT_MULTIPLE = 256  # llama.cpp rounds a context up to this


def read_config(file: ModelFile, context: int | None = None) -> Config:
    """`context`, by default the trained one, chooses between LongRoPE's two sets of factors."""
    if not (architecture := ARCHITECTURES.get(file.architecture)):
        raise UnknownArchitectureError(
            f"cannot run the architecture {file.architecture!r}, only {', '.join(ARCHITECTURES)}"
        )
    keys = Keys(file.architecture, file.metadata, file.tensors)
    _refuse_what_we_lack(keys, architecture)
    width, heads = keys.count("embedding_length"), keys.count("attention.head_count")
    head_size, trained = keys.count("attention.key_length", width // heads), keys.count("context_length")
    if keys.count("attention.value_length", head_size) != head_size:
        raise keys.refusal("attention.value_length", f"must equal the head size, {head_size}")
    if head_size not in range(4, MAX_HEAD_SIZE + 1, 2):
        raise keys.refusal("attention.key_length", f"must be even and from 4 to {MAX_HEAD_SIZE}")
    # The last blocks may be for speculative decoding alone.
    drafts = int(keys.number("nextn_predict_layers", 0))
    if (layers := keys.count("block_count") - drafts) < 1:
        raise keys.refusal("nextn_predict_layers", "leaves no layer to run")
    kv_heads = tuple(keys.per_layer("attention.head_count_kv", layers, heads))
    if not architecture.has_convolutions and not all(kv_heads):
        raise keys.refusal("attention.head_count_kv", "is zero for a layer, which only a hybrid allows")
    if any(count and heads % count for count in kv_heads):
        raise keys.refusal("attention.head_count_kv", f"must divide the {heads} heads")
    rope = _rope(keys, architecture, head_size, trained)
    scaling = keys.take("rope.scaling.type", "linear")
    factors = rope_tensors(scaling)
    is_long = aligned(context or trained, _CONTEXT_MULTIPLE) > rope.original_context
    usual = Config(
        architecture=architecture,
        layers=layers,
        width=width,
        feed_forward=keys.count("feed_forward_length", 0, least=0),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocabulary=file.tensors[EMBEDDINGS].rows if EMBEDDINGS in file.tensors else 0,
        tied="output.weight" not in file.tensors,
        norm_epsilon=keys.number("attention.layer_norm_rms_epsilon"),
        trained_context=trained,
        rope=replace(
            rope, frequency_factors=_frequency_factors(file, factors[-1 if is_long else 0], rope.dims)
        ),
        has_long_factors=is_long and scaling == "longrope",
        rope_scaling=scaling,
        draft_layers=drafts,
        rotation=read_rotation(file.metadata, file.tensors),
    )
    config = architecture.read_header(keys, usual)
    _refuse_unfit(keys, config)
    return config


def _refuse_unfit(keys: Keys, config: Config) -> None:
    """What only the architecture's own keys and blocks show."""
    if keys.number("expert_count", 0) and not config.experts:
        raise keys.refusal(
            "expert_count", f"asks for a mixture of experts, which {config.architecture.name} has not"
        )
    if config.rotation and not config.architecture.may_be_rotated:
        raise BankmlError(
            f"cannot run this model: a {config.architecture.name} cannot have a Hadamard rotation"
        )
    for block in config.blocks:
        if isinstance(block.feed_forward, Dense) and not block.feed_forward.hidden:
            keys.count("feed_forward_length")
        if isinstance(own := block.mixer, Attention) and own.head_size > MAX_HEAD_SIZE:
            raise keys.refusal("attention.key_length_swa", f"must be at most {MAX_HEAD_SIZE}")


def rope_tensors(scaling: str) -> tuple[str, ...]:
    """Those that a file may have, and that its `Rope` accounts for."""
    return _LONGROPE_FACTORS if scaling == "longrope" else _FREQUENCY_FACTORS


def _refuse_what_we_lack(keys: Keys, architecture: Architecture) -> None:
    if not keys.take("attention.causal", True):
        raise keys.refusal("attention.causal", "is false, as in an encoder, and bankml runs only decoders")
    for name, wish in architecture.refused_keys.items():
        if keys.number(name, 0):
            raise keys.refusal(name, f"asks for {wish}, which bankml does not implement")
    for name, only in architecture.fixed_keys.items():
        if (value := keys.count(name)) != only:
            raise keys.refusal(name, f"is {value}, and bankml implements only {only}")


def _rope(keys: Keys, architecture: Architecture, head_size: int, context: int) -> Rope:
    """In float32, step by step as llama.cpp does it, since the last bit of these reaches every logit."""
    dims = keys.count("rope.dimension_count", head_size)
    if not architecture.partial_rope and dims != head_size:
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
        pairing=architecture.rope_pairing,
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
