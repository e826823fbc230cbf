"""Seeded models with real geometry and random weights. Blocks are drawn directly, not quantised."""

import math
import zlib
from collections.abc import Iterator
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
from bankml.gguf.formats import FILE_TYPES, QUANTISATION_VERSION, Format, format_named
from bankml.gguf.guard import SYNTHETIC_KEY
from bankml.gguf.quants import Bytes, Floats
from bankml.gguf.writer import PendingTensor, pending_values, row_ranges, write_gguf
from bankml.hub.mixes import Q4_K_M, Q4_K_M_FILE_TYPE, q4_k_m_format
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
# The root mean square of evenly drawn codes.
_CODE_RMS = {"Q1_0": 1.0, "Q2_0": math.sqrt(1.5), "Q4_0": math.sqrt(21.5), "Q5_0": 9.25, "Q8_0": 73.9}
_CODE_RMS |= {"Q4_K": 4.61 * 48.4, "Q6_K": 18.5 * 97.8}  # times that of their integer scales
_FILE_TYPES = {**FILE_TYPES, Q4_K_M: Q4_K_M_FILE_TYPE}
_TERNARY_RMS = math.sqrt(0.5)
_LOW_BITS = np.uint64(0x5555_5555_5555_5555)


def config_named(name: str) -> Config:
    if name not in CONFIGS:
        raise BankmlError(f"unknown synthetic model {name!r}; choose one of {', '.join(CONFIGS)}")
    return CONFIGS[name]


def synthetic_format_named(name: str) -> str:
    if name.upper() not in _FILE_TYPES:
        raise BankmlError(
            f"cannot make a synthetic model as {name!r}; choose one of {', '.join(_FILE_TYPES)}"
        )
    return name.upper()


def write_synthetic(path: Path, name: str, format: str, seed: int = 0, progress: bool = False) -> None:
    config, format = config_named(name), synthetic_format_named(format)
    # Real Bonsai is ternary. The tiny models use code 3 as well, so that tests meet it.
    ternary = format == "Q2_0" and name.startswith("bonsai")
    tensors = [pending_values(*item) for item in derived_tensors(config).items()]
    for tensor, shape in weight_shapes(config).items():
        # Raw PCG64 output is the same in every NumPy release, which Generator's methods do not promise.
        bits = np.random.PCG64([seed, zlib.crc32(tensor.encode())])
        if is_kept_as_floats(tensor, shape):
            values = _vector(bits, tensor, math.prod(shape), config)
            tensors.append(pending_values(tensor, values.reshape(shape)))
        else:
            kind = q4_k_m_format(tensor, shape[1], config) if format == Q4_K_M else format_named(format)
            pieces = partial(_matrix, bits, shape, kind, _matrix_rms(tensor, shape[1]), ternary)
            tensors.append(PendingTensor(tensor, kind, shape, pieces))
    metadata = {
        **header_keys(config),
        "general.name": f"synthetic {name}",
        "general.file_type": _FILE_TYPES[format],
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


def _matrix(
    bits: np.random.PCG64, shape: tuple[int, ...], format: Format, rms: float, ternary: bool
) -> Iterator[Bytes]:
    halves = _half_table(format, rms, ternary)
    for start, stop in row_ranges(shape):
        nbytes = (stop - start) * format.row_bytes(shape[1])
        words = bits.random_raw(-(-nbytes // 8))
        if ternary:
            words &= ~((words & _LOW_BITS) << np.uint64(1))  # code 3 becomes code 1, a zero
        blocks = words.view(np.uint8)[:nbytes].reshape(-1, format.block_bytes)
        if format.name == "Q8_0":
            codes = blocks.view(np.int8)
            codes += codes == -128  # no quantiser writes it
        # Every block has an f16: its scale or, in F16, the weight itself.
        half = blocks.view("<u2")[:, -1 if format.name == "Q6_K" else 0]
        half[:] = halves.take(half)
        if format.name == "Q4_K":
            _centre_q4_k(blocks)
        if format.name == "Q6_K":
            scales = blocks[:, 192:208]
            scales[:] = scales & 0xBF | ~scales >> 1 & 0x40  # of either sign, and at least 64 in size
        yield blocks


def _centre_q4_k(blocks: Bytes) -> None:
    """Scales from 32 to 63, and mins that share all but their two lowest bits, to offset the mean code."""
    _, scales, mins, nibbles = blocks.view("<u4").T[:4]
    scales |= 0xA0A0A0A0
    mins[:] = scales & 0xFCFCFCFC | mins & 0x03030303
    nibbles[:] = nibbles & 0x3F3F3F3F | nibbles << 4 & 0xC0C0C0C0
    d, dmin = blocks.view("<f2").T[:2]
    dmin[:] = 7.5 * d


def _half_table(format: Format, rms: float, ternary: bool) -> np.ndarray:
    """The bits of an f16 for each 16-bit random number."""
    even = np.linspace(-1, 1, 1 << 16)
    if format.name == "F16":
        return (even * math.sqrt(3) * rms).astype("<f2").view("<u2")
    scales = (1 + 0.25 * even) * rms / (_TERNARY_RMS if ternary else _CODE_RMS[format.name])
    if format.name in ("Q5_0", "Q4_0", "Q2_0") and not ternary:
        scales[1::2] *= -1  # these codes are lopsided; signed scales keep the weights' mean at zero
    return scales.astype("<f2").view("<u2")
