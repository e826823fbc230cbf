"""Llama, and Mistral without its sliding window."""

from collections.abc import Mapping
from typing import Any

from bankml.architectures.record import PRE_TOKENIZER_KEY, Architecture, Corrections, Shapes
from bankml.architectures.settings import Settings, size
from bankml.errors import BankmlError

_LLAMA3_TOKENS = {128006: "<|start_header_id|>", 128009: "<|eot_id|>"}


def _usual_settings(settings: Settings) -> Settings:
    has_window = settings["model_type"] == "mistral" and "sliding_window" in settings
    if has_window and size(settings, "sliding_window") < size(settings, "max_position_embeddings"):
        raise BankmlError("sliding_window is set, and sliding-window attention is not supported")
    return {"num_key_value_heads": size(settings, "num_attention_heads")} | settings


def _ollama_corrections(metadata: Mapping[str, Any], shapes: Shapes) -> Corrections:
    tokens = metadata.get("tokenizer.ggml.tokens")
    is_unnamed_llama3 = (
        metadata.get(PRE_TOKENIZER_KEY, "") in ("", "default")
        and isinstance(tokens, list)
        and all(tokens[index : index + 1] == [text] for index, text in _LLAMA3_TOKENS.items())
    )
    return Corrections({PRE_TOKENIZER_KEY: "llama-bpe"} if is_unnamed_llama3 else {})


LLAMA = Architecture(
    name="llama",
    rope_pairing="adjacent",
    may_be_rotated=True,
    ollama_corrections=_ollama_corrections,
    model_types=("llama", "mistral"),
    usual_settings=_usual_settings,
    default_rope_base=10000,  # the first Llamas are older than this key, and than `num_key_value_heads`
    rope_types=("default", "linear", "yarn", "llama3"),
    free_head_size=True,
    optional_biases=True,
    adds_bos=True,
)
