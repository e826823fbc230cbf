"""SmolLM3: Llama's block, with no RoPE in every fourth layer."""

from bankml.architectures.record import Architecture
from bankml.architectures.settings import Settings, require, size
from bankml.errors import BankmlError

_NO_ROPE_INTERVAL = 4  # GGUF has no key for it, and llama.cpp takes it for granted


def _has_rope(layer: int) -> bool:
    return (layer + 1) % _NO_ROPE_INTERVAL != 0


def _usual_settings(settings: Settings) -> Settings:
    layers = size(settings, "num_hidden_layers")
    if "no_rope_layers" not in settings:
        require(settings, {"no_rope_layer_interval": _NO_ROPE_INTERVAL})
    elif not _is_usual_pattern(settings["no_rope_layers"], layers):
        raise BankmlError("no_rope_layers must be 0 for every fourth layer, and 1 for each of the others")
    types = settings.get("layer_types", [])
    if not isinstance(types, list) or any(kind != "full_attention" for kind in types):
        raise BankmlError(f"layer_types must be a list of full_attention, not {types!r:.60}")
    return {"tie_word_embeddings": True} | settings  # transformers 4 leaves out this default


def _is_usual_pattern(flags: object, layers: int) -> bool:
    if not isinstance(flags, list) or len(flags) < layers:
        return False
    return all(flag == _has_rope(layer) for layer, flag in enumerate(flags[:layers]))


SMOLLM3 = Architecture(
    name="smollm3",
    rope_pairing="adjacent",
    has_rope=_has_rope,
    usual_settings=_usual_settings,
    free_head_size=True,
)
