"""A byte-level BPE vocabulary of any size, with ChatML, so that a synthetic model can take and give text."""

from itertools import islice, product
from typing import Any

from gguf.constants import TokenType
from gguf.vocab import bytes_to_unicode

from bankml.architectures import Architecture

_CHATML = (
    "{% for turn in messages %}"
    "{{ '<|im_start|>' ~ turn['role'] ~ '\\n' ~ turn['content'] ~ '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_CONTROL = ["<|begin_of_text|>", "<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_BYTE_SYMBOLS = [symbol for _, symbol in sorted(bytes_to_unicode().items())]  # GPT-2's alphabet
_SPACE = "Ġ"
_MERGED_WORDS = ["user", "system", "assistant", "Hello"] + [
    _SPACE + word for word in ("the", "and", "of", "to", "in", "is", "that", "for", "you", "with", "world")
]
_SYLLABLES = [consonant + vowel for consonant in "bdgklmnprsvz" for vowel in "aeiou"]


def synthetic_vocabulary(size: int, architecture: Architecture) -> dict[str, Any]:
    """The tokenizer keys. Invented words fill the size: a model can say them, but no merge leads to them."""
    merges = dict.fromkeys((word[:end], word[end]) for word in _MERGED_WORDS for end in range(1, len(word)))
    tokens = _BYTE_SYMBOLS + [left + right for left, right in merges]
    words = (_SPACE + "".join(parts) for length in (2, 3, 4) for parts in product(_SYLLABLES, repeat=length))
    tokens += islice(words, size - len(tokens) - len(_CONTROL))
    types = [int(TokenType.NORMAL)] * len(tokens) + [int(TokenType.CONTROL)] * len(_CONTROL)
    tokens += _CONTROL
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": architecture.pre_tokenizer,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges],
        "tokenizer.ggml.bos_token_id": tokens.index("<|begin_of_text|>"),
        "tokenizer.ggml.eos_token_id": tokens.index("<|im_end|>"),
        "tokenizer.ggml.padding_token_id": tokens.index("<|endoftext|>"),
        "tokenizer.ggml.add_bos_token": architecture.adds_bos,
        "tokenizer.chat_template": _CHATML,
    }
