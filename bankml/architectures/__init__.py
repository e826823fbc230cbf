"""One record for each architecture. Loading, converting and synthesising read it, and never test a name."""

from bankml.architectures import lfm2, llama, qwen2, qwen3, smollm3
from bankml.architectures.record import Architecture

_REGISTRY = (
    llama.LLAMA,
    qwen2.QWEN2,
    qwen3.QWEN3,
    lfm2.LFM2,
    smollm3.SMOLLM3,
)
ARCHITECTURES = {architecture.name: architecture for architecture in _REGISTRY}
MODEL_TYPES = {name: each for each in _REGISTRY for name in (each.name, *each.other_model_types)}

__all__ = ["ARCHITECTURES", "MODEL_TYPES", "Architecture"]
