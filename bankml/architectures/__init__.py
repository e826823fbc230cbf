"""One record for each architecture. Loading, converting and synthesising read it, and never test a name."""

from bankml.architectures import (
    gemma3,
    gemma4,
    gpt_oss,
    lfm2,
    lfm2moe,
    llama,
    qwen2,
    qwen3,
    qwen3moe,
    qwen35,
    qwen35moe,
    smollm3,
)
from bankml.architectures.record import Architecture

_REGISTRY = (
    llama.LLAMA,
    qwen2.QWEN2,
    qwen3.QWEN3,
    lfm2.LFM2,
    smollm3.SMOLLM3,
    qwen3moe.QWEN3MOE,
    lfm2moe.LFM2MOE,
    qwen35.QWEN35,
    qwen35moe.QWEN35MOE,
    gemma3.GEMMA3,
    gemma4.GEMMA4,
    gpt_oss.GPT_OSS,
)
ARCHITECTURES = {architecture.name: architecture for architecture in _REGISTRY}
MODEL_TYPES = {name: each for each in _REGISTRY for name in each.model_types or (each.name,)}

__all__ = ["ARCHITECTURES", "MODEL_TYPES", "Architecture"]
