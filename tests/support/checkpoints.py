"""Small random checkpoints of the families with experts, windows or delta layers, laid out as published."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from support.gguf_files import VOCABULARY, byte_level_tokenizer

TOKENS = 383  # the tokenizer's. Of Gemma's embedding, llama.cpp's converter keeps no more rows.
WINDOW = 24
IDS = np.random.default_rng(0).integers(0, TOKENS, 3 * WINDOW).tolist()
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
_QWEN35 = {
    "layer_types": [LINEAR, FULL, LINEAR],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,  # three to a key head, or the reordering would be its own inverse
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]},
}
_GEMMA4 = {
    "vocab_size": TOKENS,
    "layer_types": [SLIDING, FULL],
    "sliding_window": WINDOW,
    "global_head_dim": 128,
    "final_logit_softcapping": 30.0,
}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 1.5e5}
# Each one's `model_type`, and its settings.
FAMILIES = {
    "qwen3moe": ("qwen3_moe", {**_EXPERTS, "num_hidden_layers": 2, "norm_topk_prob": True}),
    "lfm2moe": ("lfm2_moe", {**_EXPERTS, "layer_types": ["conv", FULL, "conv"], "num_dense_layers": 1}),
    "qwen35": ("qwen3_5_text", {**_QWEN35, "tie_word_embeddings": True}),
    "qwen35moe": ("qwen3_5_moe_text", {**_QWEN35, **_EXPERTS, "shared_expert_intermediate_size": 128}),
    "gemma3": (
        "gemma3_text",
        {
            "vocab_size": TOKENS,
            "layer_types": [SLIDING] * 5 + [FULL],
            "sliding_window": WINDOW,
            "query_pre_attn_scalar": 64,
            "rope_parameters": {
                FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
                SLIDING: {"rope_type": "default", "rope_theta": 500.0},
            },
        },
    ),
    "gemma4": (
        "gemma4_text",
        {
            **_GEMMA4,
            "layer_types": [SLIDING, FULL] * 2,
            "vocab_size_per_layer_input": TOKENS,
            "hidden_size_per_layer_input": 32,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
        },
    ),
    "gemma4moe": (
        "gemma4_text",
        {
            **_GEMMA4,
            **_KEYS_AS_VALUES,
            "hidden_size_per_layer_input": 0,
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 96,
        },
    ),
    "gemma4unified": ("gemma4_unified_text", _GEMMA4 | _KEYS_AS_VALUES),
    "gpt-oss": (
        "gpt_oss",
        {
            "num_hidden_layers": 2,
            "intermediate_size": 96,
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "sliding_window": WINDOW,
            "rope_parameters": _YARN | {"truncate": True},
        },
    ),
}
FAMILIES["gpt-oss-mxfp4"] = FAMILIES["gpt-oss"]
# The wrapper's class, where its language model's tensors are, and a tensor of its other parts.
_WRAPPERS = {
    "qwen3_5_text": ("Qwen3_5", "model.language_model.", "model.visual.pos_embed.weight"),
    "qwen3_5_moe_text": ("Qwen3_5Moe", "model.language_model.", "model.visual.pos_embed.weight"),
    "gemma3_text": ("Gemma3", "language_model.model.", "multi_modal_projector.mm_soft_emb_norm.weight"),
    "gemma4_text": ("Gemma4", "model.language_model.", "model.audio_tower.output_proj.weight"),
    "gemma4_unified_text": ("Gemma4Unified", "model.language_model.", "model.vision_embedder.pos_embedding"),
}
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    logits: np.ndarray  # transformers', for IDS
    expert_shares: np.ndarray  # (routers, experts): of the tokens, those that chose each


def write_family(folder, family, **changes):
    import torch

    model = _random_model(family, changes)
    packed = _pack_experts(model) if family.endswith("mxfp4") else {}
    choices = []
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, inputs: choices.append(inputs[1].numpy().ravel()))
    with torch.no_grad():
        logits = model(torch.tensor([IDS])).logits[0].numpy()
    model.save_pretrained(folder)
    byte_level_tokenizer().save(str(folder / "tokenizer.json"))
    tokenizer = {"eos_token": "<|im_end|>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    _publish(folder, packed)
    shares = np.array([np.bincount(each, minlength=_EXPERTS["num_experts"]) for each in choices])
    return Checkpoint(folder, logits, shares / len(IDS))


def _random_model(family, changes):
    """Its values are those of bfloat16, and every one of them shows in the logits."""
    import torch
    import transformers

    transformers.utils.logging.disable_progress_bar()
    model_type, own = FAMILIES[family]
    settings = _SIZES | {"num_hidden_layers": len(own.get("layer_types", ()))} | own | changes
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(settings)))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    generator = torch.Generator().manual_seed(0)
    for name, values in model.state_dict().items():
        noise = torch.randn(values.shape, generator=generator)
        if name.endswith("embed_tokens.weight") and not config.tie_word_embeddings:
            pass  # tokens stay distinct, so that routers spread them
        elif model_type == "gpt_oss" and name.endswith("gate_up_proj"):
            noise /= 4  # its clamp shows
        elif model_type == "gpt_oss" and name.endswith("down_proj"):
            noise /= 128
        elif values.ndim > 1:
            noise /= values.shape[-1] ** 0.5
        elif name.endswith(("norm.weight", "norm_1.weight", "norm_2.weight", "scale", "scalar")):
            noise = values + noise / 4  # which starts at 0 or 1, as the norm has it
            if model_type.startswith("gemma4") and name.endswith("q_norm.weight"):
                noise /= 8  # its scores are not scaled
        elif name.endswith("bias"):
            noise /= 16 if "expert_bias" in name else 4
        values.copy_(noise.bfloat16())
    return model


def _pack_experts(model):
    """Gives the experts values that MXFP4 holds, and returns its tensors."""
    import torch

    rng, packed = np.random.default_rng(0), {}
    for name, values in model.state_dict().items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            count, cols, rows = values.shape
            codes = rng.integers(0, 16, (count, rows, cols // 32, 32), np.uint8)
            scales = rng.integers(120, 123, codes.shape[:-1], np.uint8)
            packed |= {f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{name}_scales": scales}
            weights = _E2M1[codes] * 2.0 ** (scales[..., None].astype(np.float32) - 127)
            values.copy_(torch.from_numpy(weights.reshape(count, rows, cols).swapaxes(1, 2)))
    return packed


def _publish(folder, packed):
    import ml_dtypes

    config, tensors = (
        json.loads((folder / "config.json").read_text()),
        load_file(folder / "model.safetensors"),
    )
    # transformers may save a language model under its wrapper's names.
    tensors = {name.replace("language_model.", ""): values for name, values in tensors.items()}
    if config.get("mtp_num_hidden_layers"):
        tensors |= _draft_layer(tensors, config)
    for layer in range(config["num_hidden_layers"])[::-1][: config.get("num_kv_shared_layers", 0)]:
        for kind in "k_proj", "v_proj", "k_norm":  # which nothing reads
            name = f"model.layers.{{}}.self_attn.{kind}.weight"
            tensors[name.format(layer)] = -tensors[name.format(layer % 2)]
    if wrapper := _WRAPPERS.get(config["model_type"]):
        stem, prefix, other = wrapper
        tensors = {
            prefix + name.removeprefix("model.") if name.startswith("model.") else name: values
            for name, values in tensors.items()
        } | {other: np.ones(4, np.float32)}
        del config["architectures"]
        config = {
            "architectures": [f"{stem}ForConditionalGeneration"],
            "model_type": config["model_type"].removesuffix("_text"),
            "tie_word_embeddings": config["tie_word_embeddings"],
            "text_config": config,
        }
    if packed:
        config["quantization_config"] = {"quant_method": "mxfp4"}
    floats = {k: v.astype(ml_dtypes.bfloat16) for k, v in tensors.items() if f"{k}_blocks" not in packed}
    save_file(floats | packed, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def _draft_layer(tensors, config):
    width, block = config["hidden_size"], f"model.layers.{config['layer_types'].index(FULL)}."
    draft = {
        name.replace(block, "mtp.layers.0."): -v for name, v in tensors.items() if name.startswith(block)
    }
    norms = "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"
    draft |= {f"mtp.{name}.weight": np.zeros(width, np.float32) for name in norms}
    return draft | {"mtp.fc.weight": np.ones((width, 2 * width), np.float32)}
