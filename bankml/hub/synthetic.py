"""Seeded models with real geometry and random weights."""

import math
import zlib
from functools import partial
from pathlib import Path

import numpy as np

from bankml.architectures.blocks import Attention
from bankml.architectures.config import (
    Config,
    derived_tensors,
    header_keys,
    is_kept_as_floats,
    weight_shapes,
)
from bankml.errors import BankmlError
from bankml.gguf.formats import QUANTISATION_VERSION, file_type_of, format_named, model_format_named
from bankml.gguf.guard import SYNTHETIC_KEY
from bankml.gguf.quants import Floats
from bankml.gguf.writer import PendingTensor, pending_values, write_gguf
from bankml.hub.mixes import Q4_K_M, Q4_K_M_FILE_TYPE, fitting, q4_k_m_format, require_a_fit
from bankml.hub.random_weights import random_matrix
from bankml.hub.synthetic_models import CONFIGS
from bankml.hub.synthetic_vocabulary import synthetic_vocabulary

GENERATOR_VERSION = 1  # raise it whenever a seed's bytes change: cached files carry it in their names


_LOGIT_RMS = 2.0
# Peaked enough that one early token still shows in a long context, and not so peaked that rounding does.
_QUERY_KEY_GAIN = 1.3
# Of values that are even about zero. A larger bias on the choice of experts would leave some idle.
_SPREADS = {
    "exp_probs_b.bias": 0.05,
    ".bias": 0.5,
    ".conv.weight": 0.5,
    "conv1d.weight": 1,
    "sinks.weight": 4,
}


def config_named(name: str) -> Config:
    if name not in CONFIGS:
        raise BankmlError(f"unknown synthetic model {name!r}; choose one of {', '.join(CONFIGS)}")
    return CONFIGS[name]


def synthetic_format_named(name: str) -> str:
    if name.upper() == Q4_K_M:
        return Q4_K_M
    try:
        return model_format_named(name).name
    except BankmlError as error:
        raise BankmlError(f"{error}, or {Q4_K_M}") from None


def write_synthetic(path: Path, name: str, format: str, seed: int = 0, progress: bool = False) -> None:
    config, format = config_named(name), synthetic_format_named(format)
    # Real Bonsai is ternary. The tiny models use code 3 as well, so that tests meet it.
    ternary, shapes = name.startswith("bonsai"), weight_shapes(config)
    if target := None if format == Q4_K_M else format_named(format):
        require_a_fit(
            target, (shape[-1] for key, shape in shapes.items() if not is_kept_as_floats(key, shape))
        )
    tensors = [pending_values(*item) for item in derived_tensors(config).items()]
    for tensor, shape in shapes.items():
        # Raw PCG64 output is the same in every NumPy release, which Generator's methods do not promise.
        bits = np.random.PCG64([seed, zlib.crc32(tensor.encode())])
        if is_kept_as_floats(tensor, shape):
            values = _floats(bits, tensor, shape, config)
            tensors.append(pending_values(tensor, values.reshape(shape)))
        else:
            kind = fitting(target, shape[-1]) if target else q4_k_m_format(tensor, shape[-1], config)
            pieces = partial(random_matrix, bits, shape, kind, _matrix_rms(tensor, shape, config), ternary)
            tensors.append(PendingTensor(tensor, kind, shape, pieces))
    metadata = {
        **header_keys(config),
        "general.name": f"synthetic {name}",
        "general.file_type": file_type_of(target) if target else Q4_K_M_FILE_TYPE,
        "general.quantization_version": QUANTISATION_VERSION,
        SYNTHETIC_KEY: f"{name}:{format}:{seed}, generator {GENERATOR_VERSION}",
        **synthetic_vocabulary(config.vocabulary, config.architecture),
    }
    write_gguf(path, metadata, tensors, progress=progress)


def _matrix_rms(name: str, shape: tuple[int, ...], config: Config) -> float:
    """Embeddings have unit size, and each projection about keeps the size of its input."""
    kind = name.split(".")[-2]
    if kind == "token_embd":
        return 1 / config.embedding_scale
    if kind == "per_layer_token_embd":
        return 1 / math.sqrt(config.per_layer_width)
    gains = {"attn_q": _QUERY_KEY_GAIN, "attn_k": _QUERY_KEY_GAIN, "output": _LOGIT_RMS}
    return gains.get(kind, 1.0) / math.sqrt(shape[-1])


def _floats(bits: np.random.PCG64, name: str, shape: tuple[int, ...], config: Config) -> Floats:
    length = math.prod(shape)
    noise = (bits.random_raw(length) >> np.uint64(40)) / 2**23 - 1  # even in [-1, 1)
    for ending, spread in _SPREADS.items():
        if name.endswith(ending):
            return (spread * noise).astype(np.float32)
    if ".ffn_gate_inp" in name and name.endswith(".weight"):  # a router, whose logits have unit size
        return (noise * math.sqrt(3 / shape[-1])).astype(np.float32)
    if name.endswith(".ssm_a"):  # some heads forget in a few tokens, and some in thousands
        return -(np.linspace(0.15, 1, length) ** 4 * (1 + 0.25 * noise)).astype(np.float32)
    weights = 1 + 0.25 * noise
    if name.endswith(("attn_q_norm.weight", "attn_k_norm.weight")):
        mixer = config.blocks[int(name.split(".")[1])].mixer
        assert isinstance(mixer, Attention)
        weights *= _QUERY_KEY_GAIN / (mixer.query_gain if "_q_" in name else 1)
    if name == f"{config.architecture.last_norm}.weight" and config.tied:
        # Without mixed signs, a tied model's likeliest token would always be the one that it was just given.
        weights *= np.sign(noise) * _LOGIT_RMS / math.sqrt(length) * config.embedding_scale
    return weights.astype(np.float32)
