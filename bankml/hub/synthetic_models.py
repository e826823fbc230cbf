"""The geometry of each synthetic model. A name that ends in -Nl has only the first N of the real layers."""

from dataclasses import replace
from typing import Any

import numpy as np

from bankml.architectures.blocks import Dense, Experts, GatedDelta
from bankml.architectures.config import Config, weight_shapes, with_llama3_scaling, with_proportion, with_yarn
from bankml.architectures.gemma3 import GEMMA3
from bankml.architectures.gemma4 import GEMMA4
from bankml.architectures.gpt_oss import GPT_OSS
from bankml.architectures.lfm2 import LFM2
from bankml.architectures.lfm2moe import LFM2MOE
from bankml.architectures.llama import LLAMA
from bankml.architectures.qwen2 import QWEN2
from bankml.architectures.qwen3 import QWEN3
from bankml.architectures.qwen3moe import QWEN3MOE
from bankml.architectures.qwen35 import QWEN35
from bankml.architectures.qwen35moe import QWEN35MOE
from bankml.architectures.rotation import Rotation, is_foldable
from bankml.architectures.windows import Window, all_but_every
from bankml_kernels.ops import Rope

_TINY: dict[str, Any] = {"width": 256, "heads": 4, "kv_heads": 2, "vocabulary": 1024}


def _qwen35(layers: int, head_size: int, delta: tuple[int, int, int], **sizes: Any) -> Config:
    """`delta` is the key heads, the value heads and their size."""
    key_heads, value_heads, size = delta
    return Config(
        QWEN35MOE if "experts" in sizes else QWEN35,
        layers,
        head_size=head_size,
        trained_context=262144,
        rope=Rope(head_size // 4, 1e7, "halves"),
        delta=GatedDelta(key_heads=key_heads, value_heads=value_heads, head_size=size, taps=4),
        delta_layers=all_but_every(4, layers),
        **sizes,
    )


def _rotated(config: Config, block: int) -> Config:
    widths = {name: shape[-1] for name, shape in weight_shapes(config).items() if is_foldable(name)}
    signs = {
        width: tuple(1 - 2 * int(word >> 63) for word in np.random.PCG64(width).random_raw(width).tolist())
        for width in sorted(set(widths.values()))
    }
    weights = frozenset([*widths, *["token_embd.weight"] * config.tied])
    rotation = Rotation(block=block, weights=weights, signs=signs, embeddings=True, grouped_values=True)
    return replace(config, rotation=rotation)


def _gemma3(
    layers: int, head_size: int, window: int, period: int, stretch: int, context: int = 32768, **sizes: Any
) -> Config:
    return Config(
        GEMMA3,
        layers,
        head_size=head_size,
        trained_context=context,
        rope=Rope(head_size, 1e6, "halves", frequency_scale=1 / stretch),
        rope_scaling="linear" if stretch > 1 else "none",
        tied=True,
        window=Window(window, all_but_every(period, layers), Rope(head_size, 1e4, "halves"), head_size),
        **sizes,
    )


def _gemma4(layers: int, head_size: int, window: int, period: int, **sizes: Any) -> Config:
    """Layers without a window have heads of twice the size, and turn a quarter of their pairs."""
    return replace(
        _gemma3(layers, head_size, window, period, 1, softcap=30.0, **sizes),
        architecture=GEMMA4,
        head_size=2 * head_size,
        rope=with_proportion(Rope(2 * head_size, 1e6, "halves"), 0.25),
    )


def _gpt_oss(layers: int, width: int, window: int, experts: int, used: int, **sizes: Any) -> Config:
    rope = with_yarn(Rope(64, 150000.0, "halves"), 32.0, 4096)
    return Config(
        GPT_OSS,
        layers,
        width,
        feed_forward=width,
        head_size=64,
        trained_context=131072,
        rope=rope,
        rope_scaling="yarn",
        tied=False,
        norm_epsilon=1e-5,
        window=Window(window, all_but_every(2, layers), rope, 64),
        experts=Experts(count=experts, used=used, each=Dense(width, "swiglu_oai"), biased=True),
        **sizes,
    )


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
        LLAMA, layers=3, feed_forward=512, head_size=64, trained_context=8192, tied=False, norm_epsilon=1e-5,
        rope=with_llama3_scaling(Rope(64, 5e5, LLAMA.rope_pairing), 8.0, 1024), **_TINY,
    ),
    "qwen3-30b-a3b-12l": Config(
        QWEN3MOE, layers=12, width=2048, feed_forward=6144, heads=32, kv_heads=4, head_size=128,
        vocabulary=151936, trained_context=40960, rope=Rope(128, 1e6, "halves"), tied=False,
        experts=Experts(count=128, used=8, each=Dense(768)),
    ),
    "lfm2-8b-a1b": Config(
        LFM2MOE, layers=24, width=2048, feed_forward=7168, heads=32, head_size=64, vocabulary=65536,
        trained_context=128000, rope=Rope(64, 1e6, "halves"), tied=True, norm_epsilon=1e-5, dense_layers=2,
        kv_heads=tuple(8 * (layer in (2, 6, 10, 14, 18, 21)) for layer in range(24)),
        experts=Experts(count=32, used=4, each=Dense(1792), is_sigmoid=True, choice_bias=True),
    ),
    "qwen3.5-0.8b": _qwen35(
        24, 256, (16, 16, 128), width=1024, feed_forward=3584, heads=8, kv_heads=2, vocabulary=248320,
        tied=True,
    ),
    "qwen3.5-4b": _qwen35(
        32, 256, (16, 32, 128), width=2560, feed_forward=9216, heads=16, kv_heads=4, vocabulary=248320,
        tied=True,
    ),
    "qwen3.5-35b-a3b-8l": _qwen35(
        8, 256, (16, 32, 128), width=2048, feed_forward=0, heads=16, kv_heads=2, vocabulary=248320,
        tied=False, experts=Experts(count=256, used=8, each=Dense(512), shared=Dense(512)),
    ),
    "bonsai-2-27b": _rotated(_qwen35(
        64, 256, (16, 48, 128), width=5120, feed_forward=17408, heads=24, kv_heads=4, vocabulary=248320,
        tied=False,
    ), block=1024),
    "gemma3-1b": _gemma3(
        26, 256, 512, 6, 1, width=1152, feed_forward=6912, heads=4, kv_heads=1, vocabulary=262144,
    ),
    "gemma3-4b": _gemma3(
        34, 256, 1024, 6, 8, width=2560, feed_forward=10240, heads=8, kv_heads=4, vocabulary=262208,
        context=131072,
    ),
    "gemma4-e2b": _gemma4(
        35, 256, 512, 5, width=1536, feed_forward=(6144,) * 15 + (12288,) * 20, heads=8, kv_heads=1,
        vocabulary=262144, per_layer_width=256, shared_kv_layers=20, context=131072,
    ),
    "gpt-oss-20b-8l": _gpt_oss(8, 2880, 128, 32, 4, heads=64, kv_heads=8, vocabulary=201088),
    "tiny-qwen3moe": Config(
        QWEN3MOE, layers=2, feed_forward=512, head_size=64, trained_context=8192, tied=False,
        rope=Rope(64, 1e6, "halves"), experts=Experts(count=12, used=3, each=Dense(256)), **_TINY,
    ),
    "tiny-lfm2moe": Config(
        LFM2MOE, layers=3, width=256, feed_forward=512, heads=4, kv_heads=(0, 2, 0), head_size=64,
        vocabulary=1024, trained_context=8192, rope=Rope(64, 1e6, "halves"), tied=True, norm_epsilon=1e-5,
        dense_layers=1, experts=Experts(count=8, used=2, each=Dense(256), is_sigmoid=True, choice_bias=True),
    ),
    "tiny-qwen35": _qwen35(5, 64, (2, 4, 64), feed_forward=512, tied=True, **_TINY),
    "tiny-qwen35moe": _qwen35(
        4, 64, (4, 4, 64), feed_forward=0, tied=False,
        experts=Experts(count=8, used=3, each=Dense(256), shared=Dense(256)), **_TINY,
    ),
    "tiny-bonsai2": _rotated(_qwen35(4, 64, (2, 4, 64), feed_forward=512, tied=True, **_TINY), block=128),
    "tiny-gemma3": _gemma3(3, 64, 48, 3, 8, feed_forward=512, softcap=8.0, **_TINY),
    "tiny-gemma4": _gemma4(
        4, 64, 48, 2, feed_forward=(256, 256, 512, 512), per_layer_width=256, shared_kv_layers=2, **_TINY,
    ),
    "tiny-gemma4moe": _gemma4(
        2, 64, 48, 2, feed_forward=256, valueless_layers=frozenset({1}),
        experts=Experts(count=8, used=2, each=Dense(256, "geglu")), **_TINY,
    ),
    "tiny-gpt-oss": _gpt_oss(2, window=48, experts=8, used=4, **_TINY),
}
# fmt: on
