"""Shards, small random checkpoints, and llama.cpp's opinion of both."""

import ctypes
import json

import llama_cpp
import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from bankml.gate.raw_gguf import INT32, UINT16, key, raw_gguf
from bankml.reference.library import function


def write_shards(folder, groups, keys=(), declared=None):
    paths = []
    for index, tensors in enumerate(groups):
        split = [
            key("split.no", index, UINT16),
            key("split.count", len(groups), UINT16),
            key("split.tensors.count", declared or sum(map(len, groups)), INT32),
        ]
        paths.append(folder / f"model-{index + 1:05}-of-{len(groups):05}.gguf")
        paths[-1].write_bytes(raw_gguf([*(keys if index == 0 else ()), *split], tensors))
    return paths


def ggml_block(type_id):
    """(weights, bytes) of a block."""
    return tuple(
        function(name, ctypes.c_int64, ctypes.c_int)(type_id) for name in ("ggml_blck_size", "ggml_type_size")
    )


def ggml_quantise(values, format):
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    quantise = function(
        "ggml_quantize_chunk", count, ctypes.c_int, pointer, pointer, count, count, count, pointer
    )
    values = np.ascontiguousarray(values, np.float32)
    out = np.zeros((len(values), format.row_bytes(values.shape[1])), np.uint8)
    assert quantise(format.type_id, values.ctypes.data, out.ctypes.data, 0, *values.shape, None) == out.size
    return out


def llama(path, **options):
    return llama_cpp.Llama(str(path), n_ctx=512, n_threads=1, n_threads_batch=1, verbose=False, **options)


def llama_logits(path, *prompts):
    """(tokens, vocabulary) for each prompt."""
    model = llama(path, logits_all=True)
    logits = []
    for ids in prompts:
        model.reset()
        model.eval(list(ids))
        logits.append(model.scores[: len(ids)].copy())
    model.close()
    return logits


CORPUS = [
    "The miller's 12 geese walked to the mill in 2024, and they'll walk there again in 20245.",
    "Hello world!  Two  spaces,\n\nnew lines;\ttabs, 1234567 numbers and café crème.",
] * 4
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
VOCABULARY = 400


def split_by(pattern):
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), bytes_only])


def byte_level_tokenizer(pre_tokenizer=None, ignore_merges=False):
    """Trained without splitting, so that its merges cross every boundary that a pre-tokenizer draws."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=380, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.pre_tokenizer = pre_tokenizer or split_by(WORDS % r"\p{N}")
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|begin|>", "<|im_end|>"])
    tokenizer.add_tokens(["<think>"])
    return tokenizer


def write_checkpoint(folder, family="llama", dtype="float32", shard_size="1GB", **settings):
    """A random model as transformers saves it. Norms and biases are random too, or a mix-up would hide."""
    import torch
    import transformers

    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in name else 0.0, 0.1 if parameter.ndim == 2 else 0.3)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    byte_level_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
