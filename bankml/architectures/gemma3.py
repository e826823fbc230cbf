"""Gemma 3. Five layers in six have a window and a RoPE of their own, and each half has a second norm."""

import math
from dataclasses import replace
from typing import Any

from bankml.architectures.blocks import Block, Dense
from bankml.architectures.config import Config
from bankml.architectures.keys import Keys
from bankml.architectures.record import CHECKPOINT_NAMES, Architecture
from bankml.architectures.settings import Settings, positive, require, section, size
from bankml.architectures.storage import Storage, kind_of, one_more
from bankml.architectures.windows import SIZE, attention_of, checkpoint_window, read_window, window_keys
from bankml.errors import BankmlError
from bankml_kernels.ops import Rope

SOFTCAP, WINDOW_ROPE_BASE = "final_logit_softcapping", 10000.0
_PERIOD = 6
_LAYERS_OF_27B = 62  # GGUF has no key for the scale of its scores, so llama.cpp goes by this
# transformers' own. The models that see leave out every setting that has its default.
_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}


def _query_scalar(config: Config) -> int:
    """Scores are divided by its square root."""
    return config.width // config.heads if config.layers == _LAYERS_OF_27B else config.head_size


def _block(config: Config, layer: int, plain: Block) -> Block:
    gain = math.sqrt(config.head_size / _query_scalar(config))
    attention = replace(attention_of(plain, config.window, layer), query_gain=gain)
    return Block(attention, Dense(config.layer_feed_forward[layer], "geglu"), post_norms=True)


def _read(keys: Keys, config: Config) -> Config:
    config = replace(config, softcap=keys.number(SOFTCAP, 0))
    if not keys.count(SIZE, 0, least=0):
        return config
    rope = replace(config.rope, base=WINDOW_ROPE_BASE, frequency_scale=1.0)
    return replace(config, window=read_window(keys, config.layers, _PERIOD, rope, config.head_size))


def _own_keys(config: Config) -> dict[str, Any]:
    return {**window_keys(config.window, config.layers), SOFTCAP: float(config.softcap)}


def gemma_settings(settings: Settings) -> Settings:
    """Leaves the full layers' RoPE as the usual one, and the others' as `rope_local_base_freq`."""
    require(settings, {"hidden_activation": "gelu_pytorch_tanh", "attn_logit_softcapping": None})
    by_type = section(settings, "rope_parameters")
    if stray := sorted(by_type.keys() - {"full_attention", "sliding_attention"}):
        raise BankmlError(f"rope_parameters must be given by layer type, but has {stray[0]!r:.60}")
    sliding = section(by_type, "sliding_attention")
    if sliding.get("rope_type", "default") != "default" or sliding.get("partial_rotary_factor", 1) != 1:
        raise BankmlError(f"rope_parameters of sliding_attention must be plain, not {sliding!r:.100}")
    base = positive(sliding, "rope_theta", positive(settings, "rope_local_base_freq", WINDOW_ROPE_BASE))
    own = {key: value for key, value in settings.items() if key not in ("rope_scaling", "hidden_act")}
    full = section(by_type, "full_attention") | section(settings, "rope_scaling")
    return {"tie_word_embeddings": True} | own | {"rope_parameters": full, "rope_local_base_freq": base}


def window_rope(settings: Settings, full: Rope, head_size: int) -> Rope:
    base = settings["rope_local_base_freq"]
    return replace(full, dims=head_size, base=base, frequency_scale=1.0, frequency_factors=None)


def checkpoint_softcap(settings: Settings) -> float:
    return positive(settings, SOFTCAP) if SOFTCAP in settings else 0.0


def _usual_settings(settings: Settings) -> Settings:
    require(settings, {"use_bidirectional_attention": False})
    return gemma_settings(_DEFAULTS | settings)


def _read_settings(settings: Settings, config: Config) -> Config:
    require(settings, {"query_pre_attn_scalar": _query_scalar(config)})
    rope = window_rope(settings, config.rope, config.head_size)
    period = size(settings, "sliding_window_pattern", _PERIOD)
    window = checkpoint_window(settings, config.layers, period, rope)
    return replace(config, window=window if window.layers else None, softcap=checkpoint_softcap(settings))


def _storages(config: Config, tensor: str, usual: Storage) -> list[Storage]:
    return [replace(usual, values=one_more) if kind_of(tensor).endswith("_norm") else usual]


_CHECKPOINT_NAMES = CHECKPOINT_NAMES | {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}

GEMMA3 = Architecture(
    name="gemma3",
    rope_pairing="halves",
    head_norms=True,
    scales_embeddings=True,
    block=_block,
    read_header=_read,
    own_keys=_own_keys,
    model_types=("gemma3", "gemma3_text"),
    other_parts=("vision_tower.", "multi_modal_projector."),
    checkpoint_names=_CHECKPOINT_NAMES,
    storages=_storages,
    usual_settings=_usual_settings,
    read_settings=_read_settings,
    default_rope_base=1e6,
    rope_types=("default", "linear"),
    free_head_size=True,
    adds_bos=True,
)
