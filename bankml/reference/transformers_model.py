"""Hugging Face's transformers as an oracle. It is imported only when asked for."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import numpy as np
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from bankml.hub.hf_tokenizer import split_pattern

_SPECIAL = "<|pad|>", "<|startoftext|>", "<|im_end|>"


def logits(folder: Path, ids: Sequence[int]) -> np.ndarray:
    """(len(ids), vocabulary), computed in float32."""
    torch, transformers = import_module("torch"), import_module("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return np.asarray(model(torch.tensor([list(ids)])).logits[0])


def write_random_lfm2(folder: Path) -> None:
    """Small, seeded, and with weights large enough that every tensor shows in the logits."""
    torch, transformers = import_module("torch"), import_module("transformers")
    transformers.utils.logging.disable_progress_bar()
    tokenizer = _byte_tokenizer()
    config = transformers.Lfm2Config(
        vocab_size=tokenizer.get_vocab_size(),
        hidden_size=256,
        intermediate_size=700,  # which the model takes two thirds of, and rounds up
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=4096,
        layer_types=["conv", "full_attention", "conv", "conv"],
    )
    model, rng = transformers.Lfm2ForCausalLM(config), np.random.default_rng(0)
    for weights in model.parameters():
        noise = rng.standard_normal(weights.shape, np.float32)
        weights.data = torch.from_numpy(1 + noise / 4 if noise.ndim == 1 else noise / noise.shape[-1] ** 0.5)
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))


def _byte_tokenizer() -> Tokenizer:
    """With `ignore_merges`, "abc" is one token, though no merge leads to it."""
    words = *_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", "abc"
    tokenizer = Tokenizer(models.BPE({w: n for n, w in enumerate(words)}, [("a", "b")], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(split_pattern(r"\p{N}{1,3}")), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.add_special_tokens(list(_SPECIAL))
    return tokenizer
