"""Qwen2 and Qwen2.5, whose Q, K and V have biases."""

from bankml.architectures.record import QKV, Architecture

QWEN2 = Architecture(
    name="qwen2",
    rope_pairing="halves",
    biased=QKV,
    tokenizer_class="Qwen2Tokenizer",
    pre_tokenizer="qwen2",
)
