"""How each family of models lays out a reply, and which layout a chat template teaches."""

from dataclasses import dataclass, replace
from functools import lru_cache

from bankml.text.tool_calls import FUNCTION_STYLE, Style, style_of


@dataclass(frozen=True)
class Thought:
    opening: str
    closing: str
    recurs: bool = False  # it may open again after content
    ends_at_call: bool = False  # a tool call may begin before it is closed
    padding: str = ""  # comes before `closing`, and is no part of the thought
    strays: tuple[str, ...] = ()  # markers that are dropped from content


@dataclass(frozen=True)
class Syntax:
    thought: Thought | None = None
    calls: Style | None = None
    has_headers: bool = False  # a reply is a series of harmony messages, each with at most one call
    pairs_results: bool = False  # the template must be told which call a tool's result answers
    # To continue a message without the template: what precedes its thought, and then its content.
    prefill: tuple[str, str] | None = None
    next_turn: tuple[str, str] | None = None  # the end of a turn, and the start of the model's


THINK = Thought("<think>", "</think>")
PLAIN, THINKING = Syntax(), Syntax(THINK)
QWEN35 = Syntax(replace(THINK, ends_at_call=True, padding="\n"))
GEMMA4 = Syntax(
    Thought(
        "<|channel>thought", "<channel|>", recurs=True, ends_at_call=True, strays=("<|channel>", "<channel|>")
    ),
    pairs_results=True,
    prefill=("<|channel>thought\n", "<channel|>"),
    next_turn=("<turn|>\n", "<|turn>model\n"),
)
HARMONY = Syntax(
    Thought("<|channel|>analysis<|message|>", "<|end|>"),
    has_headers=True,
    pairs_results=True,
    prefill=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
)


@lru_cache(maxsize=8)
def syntax_of(template: str) -> Syntax:
    calls = style_of(template)
    if "<|channel|>" in template:
        family = HARMONY
    elif "<|channel>" in template:
        family = GEMMA4
    elif THINK.opening in template or THINK.closing in template:
        family = QWEN35 if calls is FUNCTION_STYLE else THINKING
    else:
        family = PLAIN
    return replace(family, calls=calls)
