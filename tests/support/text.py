"""Seeded texts and conversations, and small vocabularies, for the text tests."""

import json
import os
import random
from functools import cache
from pathlib import Path

import gguf
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

CONTROL_TEXTS = [
    *["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>", "</s>", "<unk>", "<|eot_id|>"],
    *["<|start_header_id|>", "<|end_header_id|>", "<mask>", "<|im_start|>>"],
]
USER_DEFINED_TEXTS = ["<think>", "</think>", "<tool_call>", "k><thi", "     \t"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = (
    "the The quick Croatia tokenizer don't I'M we'Ve they'LL she'd it's 'RE 'tis naïve Straße İstanbul "
    "привет κόσμος مرحبا שלום नमस्ते สวัสดี 你好世界 こんにちは 안녕하세요 Việt e\u0301 '\u017f 3.14159 1234567 "
    "٣٤٥ ½ Ⅷ ² 😀 🦙 👩‍👩‍👧 🇬🇧 ❤️ def f(x): return x**2 }); </div> #include // -> != ... === $5 a_b ▁ Ġ"
)
SPACES = [" "] * 8 + [
    "",
    "",
    "  ",
    "   ",
    "\n",
    "\n\n",
    "\r\n",
    "\t",
    " \n ",
    "\xa0",
    "\u3000",
    "\x85",
    "\x0b",
]
CODE_POINTS = [(0, 0x80), (0x80, 0x800), (0x800, 0xD800), (0xE000, 0x20000), (0x20000, 0x110000)]


def vectors_folder():
    if not os.environ.get("BANKML_VECTORS"):
        pytest.skip("BANKML_VECTORS does not name a folder of llama.cpp's test vectors")
    return Path(os.environ["BANKML_VECTORS"])


def _fragment(rng):
    kind = rng.random()
    if kind < 0.65:
        return rng.choice(WORDS.split())
    if kind < 0.75:
        marker = rng.choice(CONTROL_TEXTS + USER_DEFINED_TEXTS)
        return marker if rng.random() < 0.8 else marker[: rng.randrange(len(marker))]
    if kind < 0.85:
        return rng.choice(" \n\t-=a0!'.") * rng.randrange(1, 40)
    return "".join(chr(rng.randrange(*rng.choice(CODE_POINTS))) for _ in range(rng.randrange(1, 5)))


def seeded_texts(count, seed=0):
    rng = random.Random(seed)
    return [
        "".join(rng.choice(SPACES) + _fragment(rng) for _ in range(rng.randrange(12))) + rng.choice(SPACES)
        for _ in range(count)
    ]


def seeded_conversations(count, seed=0):
    """Keyword arguments for `render`: system prompts, thinking, tools, tool calls and their results."""
    rng = random.Random(seed)
    tool = {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "Today's <b>weather</b> & wind, in °C",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string"}},
                "required": ["city"],
            },
        },
    }

    def say(role, prefix=""):
        words = (rng.choice(WORDS.split()) + rng.choice(SPACES[:17]) for _ in range(rng.randrange(1, 9)))
        return {"role": role, "content": prefix + "".join(words)}

    for _ in range(count):
        tools = [tool] * rng.choice([0, 0, 1, 2])
        messages = [say("system")] * (rng.random() < 0.5) + [say("user")]
        for _ in range(rng.randrange(4)):
            if tools and rng.random() < 0.5:
                call = {"name": "weather", "arguments": {"city": rng.choice(WORDS.split())}}
                calls = [{"id": "call00001", "type": "function", "function": call}]
                messages += [{"role": "assistant", "content": "", "tool_calls": calls}, say("tool")]
            messages += [say("assistant", rng.choice(["", "<think>\nhmm\n</think>\n\n"])), say("user")]
        switches = rng.choice([{}, {"enable_thinking": True}, {"enable_thinking": False}])
        yield {
            "messages": messages,
            "tools": tools or None,
            "add_generation_prompt": rng.random() < 0.8,
        } | switches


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
