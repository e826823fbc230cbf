"""LFM2 and LFM2.5, in most of whose blocks a short convolution stands for attention."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bankml.architectures.blocks import SHORT_TAPS
from bankml.architectures.config import Config
from bankml.architectures.record import CHECKPOINT_NAMES, PRE_TOKENIZER_KEY, Architecture, Corrections, Shapes
from bankml.architectures.settings import Settings, flag, layers_of_type, positive, present, require, size
from bankml.errors import BankmlError

_OLDER_NAMES = {"intermediate_size": "block_ff_dim", "tie_word_embeddings": "tie_embedding"}


def _usual_settings(settings: Settings) -> Settings:
    """transformers lets the older names win.

    Published configs leave out that the output is tied. If it is not, `lm_head` is refused as different.
    """
    older = {key: settings[old] for key, old in _OLDER_NAMES.items() if old in settings}
    usual = {"tie_word_embeddings": True} | settings | older
    return usual | {"intermediate_size": _feed_forward(usual), "rms_norm_eps": positive(usual, "norm_eps")}


def _feed_forward(settings: Settings) -> int:
    width = size(settings, "intermediate_size")
    present(settings, "block_auto_adjust_ff_dim")
    if not flag(settings, "block_auto_adjust_ff_dim"):
        return width
    width = int(positive(settings, "block_ffn_dim_multiplier") * (2 * width // 3))
    return width + -width % size(settings, "block_multiple_of")


def _read_settings(settings: Settings, config: Config) -> Config:
    layers = config.layers
    present(settings, "conv_L_cache")
    require(settings, {"conv_L_cache": SHORT_TAPS, "conv_bias": False})
    if "layer_types" not in settings and "full_attn_idxs" in settings:
        attending = settings["full_attn_idxs"]
        if not isinstance(attending, list) or any(n not in range(layers) for n in attending):
            raise BankmlError(f"full_attn_idxs must list layers below {layers}, not {attending!r:.60}")
        convolutions = frozenset(range(layers)) - frozenset(attending)
    else:
        convolutions = layers_of_type(settings, "conv", layers)
    if len(convolutions) == layers:
        raise BankmlError("layer_types has no full_attention, and GGUF's LFM2 needs one")
    kv_heads = (0 if layer in convolutions else count for layer, count in enumerate(config.layer_kv_heads))
    return replace(config, kv_heads=tuple(kv_heads))


def _ollama_corrections(metadata: Mapping[str, Any], shapes: Shapes) -> Corrections:
    # The header may give the length from before LFM2 takes two thirds of it.
    gate = shapes.get("blk.0.ffn_gate.weight")
    keys: dict[str, int | str] = {"lfm2.feed_forward_length": gate[0]} if gate else {}
    usual, own = "output_norm.weight", f"{LFM2.last_norm}.weight"
    if usual not in shapes or own in shapes:
        return Corrections(keys)
    return Corrections(keys | {PRE_TOKENIZER_KEY: "lfm2"}, {usual: own})


_CHECKPOINT_NAMES = CHECKPOINT_NAMES | {
    "token_embd_norm": "model.embedding_norm",
    "attn_norm": "operator_norm",
    "attn_output": "self_attn.out_proj",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "in_proj": "conv.in_proj",
    "conv": "conv.conv",
    "out_proj": "conv.out_proj",
    "ffn_norm": "ffn_norm",
    "ffn_gate": "feed_forward.w1",
    "ffn_up": "feed_forward.w3",
    "ffn_down": "feed_forward.w2",
}

LFM2: Architecture = Architecture(
    name="lfm2",
    rope_pairing="halves",
    partial_rope=True,
    head_norms=True,
    last_norm="token_embd_norm",
    has_convolutions=True,
    fixed_keys={"shortconv.l_cache": SHORT_TAPS},
    refused_keys={"attention.sliding_window": "a window"},
    ollama_corrections=_ollama_corrections,
    checkpoint_names=_CHECKPOINT_NAMES,
    usual_settings=_usual_settings,
    read_settings=_read_settings,
    pre_tokenizer_names={"llama-bpe": "lfm2"},
    pre_tokenizer="lfm2",
    adds_bos=True,
)
