"""Qwen3, and so Bonsai, which normalise each head of Q and K."""

from bankml.architectures.record import Architecture
from bankml.architectures.settings import Settings, present


def _usual_settings(settings: Settings) -> Settings:
    present(settings, "head_dim")  # transformers would not derive it from the width
    return settings


QWEN3 = Architecture(
    name="qwen3",
    rope_pairing="halves",
    head_norms=True,
    may_be_rotated=True,
    usual_settings=_usual_settings,
    free_head_size=True,
    tokenizer_class="Qwen2Tokenizer",
    pre_tokenizer="qwen2",
)
