"""Seeded texts and conversations."""

import random
from collections.abc import Iterator, Sequence
from typing import Any

CONTROL_TEXTS = [
    *["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>", "</s>", "<unk>", "<|eot_id|>"],
    *["<|start_header_id|>", "<|end_header_id|>", "<mask>", "<|im_start|>>"],
]
USER_DEFINED_TEXTS = ["<think>", "</think>", "<tool_call>", "k><thi", "     \t"]
WORDS = (
    "the The quick Croatia tokenizer don't I'M we'Ve they'LL she'd it's 'RE 'tis naïve Straße İstanbul "
    "привет κόσμος مرحبا שלום नमस्ते สวัสดี 你好世界 こんにちは 안녕하세요 Việt e\u0301 '\u017f 3.14159 1234567 "
    "٣٤٥ ½ Ⅷ ² 😀 🦙 👩‍👩‍👧 🇬🇧 ❤️ def f(x): return x**2 }); </div> #include // -> != ... === $5 a_b ▁ Ġ"
)
PLAIN_SPACES = [*[" "] * 8, "", "", "  ", "   ", "\n", "\n\n", "\r\n", "\t", " \n "]
SPACES = [*PLAIN_SPACES, "\xa0", "\u3000", "\x85", "\x0b"]
CODE_POINTS = [(0, 0x80), (0x80, 0x800), (0x800, 0xD800), (0xE000, 0x20000), (0x20000, 0x110000)]
_SENTENCE_PARTS = (
    ("The miller", "A baker", "Her brother", "The old ferryman", "Nobody in the village"),
    ("counted", "sold", "painted", "lost", "carried home"),
    ("12 geese", "a sack of flour", "three red doors", "the key to the barn", "seven loaves"),
    ("on Monday.", "before the rain.", "and then slept.", "in 1987.", "for the second time."),
)


def seeded_story(words: int, seed: int = 0) -> str:
    """Plain English of at least so many words, and so of at least as many tokens."""
    rng = random.Random(seed)
    return " ".join(rng.choice(parts) for _ in range(words // 6 + 1) for parts in _SENTENCE_PARTS)


def _fragment(rng: random.Random, markers: Sequence[str]) -> str:
    kind = rng.random()
    if kind < 0.65:
        return rng.choice(WORDS.split())
    if kind < 0.75:
        marker = rng.choice([*CONTROL_TEXTS, *USER_DEFINED_TEXTS, *markers])
        return marker if rng.random() < 0.8 else marker[: rng.randrange(len(marker))]
    if kind < 0.85:
        return rng.choice(" \n\t-=a0!'.") * rng.randrange(1, 40)
    return "".join(chr(rng.randrange(*rng.choice(CODE_POINTS))) for _ in range(rng.randrange(1, 5)))


def seeded_texts(count: int, seed: int = 0, markers: Sequence[str] = ()) -> list[str]:
    """Scripts, emoji, whitespace, code, and whole or cut special tokens, among them `markers`."""
    rng = random.Random(seed)
    return [
        "".join(rng.choice(SPACES) + _fragment(rng, markers) for _ in range(rng.randrange(12)))
        + rng.choice(SPACES)
        for _ in range(count)
    ]


def seeded_conversations(count: int, seed: int = 0) -> Iterator[dict[str, Any]]:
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

    def say(role: str, prefix: str = "") -> dict[str, Any]:
        words = (rng.choice(WORDS.split()) + rng.choice(PLAIN_SPACES) for _ in range(rng.randrange(1, 9)))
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
