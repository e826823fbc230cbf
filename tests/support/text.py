"""Small vocabularies for the text tests."""

import json
import os
from functools import cache
from pathlib import Path

import gguf
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from bankml.gate.texts import CONTROL_TEXTS, USER_DEFINED_TEXTS, seeded_texts

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def vectors_folder():
    if not os.environ.get("BANKML_VECTORS"):
        pytest.skip("BANKML_VECTORS does not name a folder of llama.cpp's test vectors")
    return Path(os.environ["BANKML_VECTORS"])


@cache
def _trained():
    """Trained on whole texts, so merges cross every word boundary and a wrong split changes the tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=2500, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(seeded_texts(1500, seed=99), trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [" ".join(pair) for pair in model["merges"]]


def bpe_metadata(pre="qwen2", **settings):
    learnt, merges = _trained()
    kinds = dict.fromkeys(CONTROL_TEXTS, 3) | dict.fromkeys(USER_DEFINED_TEXTS, 4)
    tokens = list(dict.fromkeys([*kinds, *learnt, "tokenizer", "Ġtokenizer", "123"]))
    return vocabulary_metadata(
        **{"model": "gpt2", "pre": pre, "tokens": tokens, "merges": merges}
        | {"token_type": [kinds.get(text, 1) for text in tokens], "bos_token_id": 3, "eos_token_id": 2}
        | settings
    )


def byte_metadata(extra=(), merges=(), pre="qwen2", **settings):
    """The 256 bytes, then `extra`."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *extra]
    return vocabulary_metadata(
        **{"model": "gpt2", "pre": pre, "tokens": tokens, "merges": list(merges), "eos_token_id": 255}
        | settings
    )


def vocabulary_metadata(**settings):
    return {f"tokenizer.ggml.{key}": value for key, value in settings.items()}


def write_vocabulary(path, metadata):
    """A vocabulary-only file, written by the gguf package."""
    writer = gguf.GGUFWriter(path, "llama")
    adders = {str: writer.add_string, bool: writer.add_bool, int: writer.add_uint32, list: writer.add_array}
    for key, value in metadata.items():
        adders[type(value)](key, value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path
