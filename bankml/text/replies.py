"""Chooses a reply's splitter, and the state that the prompt leaves it in."""

from collections.abc import Mapping
from typing import Any

from bankml.text.chat import template_source
from bankml.text.splitter import Splitter, Start, splitter_of
from bankml.text.syntax import PLAIN, Syntax, syntax_of
from bankml.text.tokenizer import Tokenizer
from bankml.text.turns import Message, ends_in_thought, is_continued, unpacked

_PROMPT_END_TOKENS = 40  # enough for any opening, even spelt a byte at a time


def reply_start(
    syntax: Syntax, tokenizer: Tokenizer, prompt: list[int], continued: Message | None = None
) -> Start:
    if not syntax.thought:
        return "content"
    last = unpacked(continued, syntax) if continued else {"content": ""}
    is_opened = tokenizer.decode(prompt[-_PROMPT_END_TOKENS:]).rstrip().endswith(syntax.thought.opening)
    if is_opened or ends_in_thought(last, syntax):
        return "thinking"
    return "content" if last["content"] else "opening"


def reply_splitter(
    metadata: Mapping[str, Any],
    tokenizer: Tokenizer,
    prompt: list[int],
    request: Any,
    variables: Mapping[str, Any],
) -> Splitter:
    """`request` has a chat's checked messages and tools. Any other is a completion, which is all content."""
    if not isinstance(request, Mapping):
        return splitter_of(PLAIN, {})
    syntax = syntax_of(template_source(metadata, bool(request["tools"])))
    functions = (tool.get("function", tool) for tool in request["tools"] or ())
    schemas = {str(each.get("name")): each.get("parameters") for each in functions if isinstance(each, dict)}
    last = {"content": ""} | request["messages"][-1]
    continues = is_continued([last], variables.get("continue_final_message"))
    return splitter_of(syntax, schemas, reply_start(syntax, tokenizer, prompt, last if continues else None))
