"""Seeded models with real geometry and random weights."""

import math
import zlib
from functools import partial
from pathlib import Path

import numpy as np

from bankml.architectures.config import (
    Config,
    derived_tensors,
    header_keys,
    is_kept_as_floats,
    weight_shapes,
    with_llama3_scaling,
    with_yarn,
)
from bankml.architectures.lfm2 import LFM2
from bankml.architectures.llama import LLAMA
from bankml.architectures.qwen2 import QWEN2
from bankml.architectures.qwen3 import QWEN3
from bankml.errors import BankmlError
from bankml.gguf.formats import QUANTISATION_VERSION, file_type_of, format_named, model_format_named
from bankml.gguf.guard import SYNTHETIC_KEY
from bankml.gguf.quants import Floats
from bankml.gguf.writer import PendingTensor, pending_values, write_gguf
from bankml.hub.mixes import Q4_K_M, Q4_K_M_FILE_TYPE, fitting, q4_k_m_format, require_a_fit
from bankml.hub.random_weights import random_matrix
from bankml.hub.synthetic_vocabulary import synthetic_vocabulary
from bankml_kernels.ops import Rope

GENERATOR_VERSION = 1  # raise it whenever a seed's bytes change: cached files carry it in their names


def _bonsai(layers: int, width: int, feed_forward: int, heads: int, context: int, tied: bool) -> Config:
    rope = with_yarn(Rope(128, 1e6, QWEN3.rope_pairing), 4.0, context // 4)
    return Config(QWEN3, layers, width, feed_forward, heads, 8, 128, 151669, context, rope, tied, "yarn")


# fmt: off
CONFIGS = {
    "bonsai-1.7b": _bonsai(layers=28, width=2048, feed_forward=6144, heads=16, context=32768, tied=True),
    "bonsai-4b": _bonsai(layers=36, width=2560, feed_forward=9728, heads=32, context=32768, tied=True),
    "bonsai-8b": _bonsai(layers=36, width=4096, feed_forward=12288, heads=32, context=65536, tied=False),
    "lfm2.5-2.6b": Config(
        LFM2, layers=30, width=2048, feed_forward=10752, heads=32, head_size=64, vocabulary=128000,
        trained_context=128000, rope=Rope(64, 1e7, LFM2.rope_pairing), tied=True, norm_epsilon=1e-5,
        kv_heads=tuple(8 * (layer in (2, 5, 9, 13, 17, 21, 24, 27)) for layer in range(30)),
    ),
    "tiny-lfm2": Config(
        LFM2, layers=5, width=256, feed_forward=512, heads=4, kv_heads=(0, 0, 2, 2, 0), head_size=64,
        vocabulary=1024, trained_context=8192, rope=Rope(64, 1e6, LFM2.rope_pairing), tied=True,
        norm_epsilon=1e-5,
    ),
    "tiny-qwen3": Config(
        QWEN3, layers=2, width=256, feed_forward=384, heads=4, kv_heads=2, head_size=128, vocabulary=1003,
        trained_context=8192, rope=with_yarn(Rope(128, 1e6, QWEN3.rope_pairing), 4.0, 2048), tied=False,
        rope_scaling="yarn",
    ),
    "tiny-qwen2": Config(
        QWEN2, layers=2, width=384, feed_forward=640, heads=6, kv_heads=2, head_size=64, vocabulary=1024,
        trained_context=4096, rope=Rope(64, 1e6, QWEN2.rope_pairing), tied=True,
    ),
    "tiny-llama": Config(
        LLAMA, layers=3, width=256, feed_forward=512, heads=4, kv_heads=2, head_size=64, vocabulary=1024,
        trained_context=8192, rope=with_llama3_scaling(Rope(64, 5e5, LLAMA.rope_pairing), 8.0, 1024),
        tied=False, norm_epsilon=1e-5,
    ),
}
# fmt: on

_LOGIT_RMS = 2.0
# Peaked enough that one early token still shows in a long context, and not so peaked that rounding does.
_QUERY_KEY_GAIN = 1.3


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
            target, (shape[1] for key, shape in shapes.items() if not is_kept_as_floats(key, shape))
        )
    tensors = [pending_values(*item) for item in derived_tensors(config).items()]
    for tensor, shape in shapes.items():
        # Raw PCG64 output is the same in every NumPy release, which Generator's methods do not promise.
        bits = np.random.PCG64([seed, zlib.crc32(tensor.encode())])
        if is_kept_as_floats(tensor, shape):
            values = _vector(bits, tensor, math.prod(shape), config)
            tensors.append(pending_values(tensor, values.reshape(shape)))
        else:
            kind = fitting(target, shape[1]) if target else q4_k_m_format(tensor, shape[1], config)
            pieces = partial(random_matrix, bits, shape, kind, _matrix_rms(tensor, shape[1]), ternary)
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


def _matrix_rms(name: str, cols: int) -> float:
    """Embeddings have unit size, and each projection about keeps the size of its input."""
    kind = name.split(".")[-2]
    if kind == "token_embd":
        return 1.0
    gains = {"attn_q": _QUERY_KEY_GAIN, "attn_k": _QUERY_KEY_GAIN, "output": _LOGIT_RMS}
    return gains.get(kind, 1.0) / math.sqrt(cols)


def _vector(bits: np.random.PCG64, name: str, length: int, config: Config) -> Floats:
    noise = (bits.random_raw(length) >> np.uint64(40)) / 2**23 - 1  # even in [-1, 1)
    if name.endswith((".bias", ".conv.weight")):
        return (0.5 * noise).astype(np.float32)
    weights = 1 + 0.25 * noise
    if name.endswith(("attn_q_norm.weight", "attn_k_norm.weight")):
        weights *= _QUERY_KEY_GAIN
    if name == f"{config.architecture.last_norm}.weight" and config.tied:
        # Without mixed signs, a tied model's likeliest token would always be the one that it was just given.
        weights *= np.sign(noise) * _LOGIT_RMS / math.sqrt(length)
    return weights.astype(np.float32)
