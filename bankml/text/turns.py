"""Fits earlier thoughts and tool calls to a template, and finds the message that is to be continued."""

import re
from collections.abc import Iterator
from itertools import chain, groupby
from typing import Any

from bankml.errors import BankmlError
from bankml.text.messages import thought_of
from bankml.text.splitter import splitter_of
from bankml.text.syntax import Syntax, syntax_of
from bankml.text.tool_calls import PYTHON_STYLE, as_python

Message = dict[str, Any]
_MAX_CALLS = 256  # pairing them with their results takes quadratic time
_READS_THOUGHTS = re.compile(r"""reasoning_content|\.thinking\b|["']thinking["']""")


def is_continued(messages: list[Message], asked: Any) -> bool:
    """`asked` is the request's `continue_final_message`. By default, an assistant's last message is."""
    last = messages[-1]
    if not isinstance(asked, bool | None):
        raise BankmlError(f"continue_final_message must be true or false, not {asked!r:.100}")
    if asked is False or (asked is None and last["role"] != "assistant"):
        return False
    if last.get("tool_calls"):
        raise BankmlError("the last message has tool calls, so it cannot be continued; add their results")
    return True


def ends_in_thought(last: Message, syntax: Syntax) -> bool:
    if not (content := last["content"]):
        return bool(thought_of(last))
    return bool(
        syntax.thought and content.rfind(syntax.thought.opening) > content.rfind(syntax.thought.closing)
    )


def unpacked(message: Message, syntax: Syntax) -> Message:
    """A reply's raw text may come back as content, and harmony's template takes no headers there."""
    if not (syntax.has_headers and message["role"] == "assistant" and message["content"].startswith("<|")):
        return message
    splitter = splitter_of(syntax, {})
    parts = [*splitter.push(message["content"]), *splitter.finish()]
    thought, content = ("".join(text for at, text in parts if at == name) for name in ("thinking", "content"))
    return message | {"content": content, "reasoning_content": thought or thought_of(message)}


def marked(last: Message, mark: str) -> Message:
    """With `mark` where the model is to go on, which is in the thought if there is nothing after it."""
    if not last["content"] and (thought := thought_of(last)):
        return last | {"reasoning_content": thought + mark}
    return last | {"content": last["content"] + mark}


def opened(prompt: str, syntax: Syntax) -> str:
    """Gemma 4's template ends the turn after a message with both content and calls, and opens no other."""
    return (
        prompt + syntax.next_turn[1] if syntax.next_turn and prompt.endswith(syntax.next_turn[0]) else prompt
    )


def prefilled(prompt: str, last: Message, syntax: Syntax) -> str:
    """`prompt` opens the assistant's turn, and may have begun a thought, or written an empty one."""
    assert syntax.prefill is not None
    before, between = syntax.prefill
    prompt = prompt.removesuffix(before + between).removesuffix(before)
    if last["content"].startswith(before):
        return prompt + last["content"]
    return prompt + before + thought_of(last) + (between + last["content"] if last["content"] else "")


def fitted_tools(tools: list[Message] | None, syntax: Syntax) -> list[Message] | None:
    """Harmony's template fails on a function that has no description."""

    def described(tool: Message) -> Message:
        own = tool.get("function")
        return (
            tool | {"function": own | {"description": own.get("description") or ""}}
            if isinstance(own, dict)
            else tool
        )

    return [*map(described, tools)] if tools and syntax.has_headers else tools


def fitted_messages(messages: list[Message], source: str) -> list[Message]:
    """Puts thoughts, tool calls and their results where this template reads them."""
    syntax, turns = syntax_of(source), list[Message]()
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        fitted = [_fitted(message, source, syntax) for message in group]
        if are_results and syntax.pairs_results and turns and turns[-1].get("tool_calls"):
            fitted = list(_with_results(turns.pop(), fitted, syntax))
        turns += fitted
    if syntax.has_headers and any(len(turn.get("tool_calls", ())) > 1 for turn in turns):
        raise BankmlError("this model makes one call at a time, so each of the tool_calls needs its result")
    return turns


def _fitted(message: Message, source: str, syntax: Syntax) -> Message:
    message = dict(message)
    if message.get("tool_calls") and "tool_calls" not in source:
        if syntax.calls is not PYTHON_STYLE:
            raise BankmlError("this model's template would drop the tool_calls in these messages")
        message["content"] += as_python(message.pop("tool_calls"))
    if thought := thought_of(message):
        message |= {"reasoning_content": thought, "thinking": thought}
        if syntax.thought and not _READS_THOUGHTS.search(source):
            message["content"] = (
                syntax.thought.opening + thought + syntax.thought.closing + message["content"]
            )
        elif syntax.has_headers and message.get("tool_calls"):  # it takes one; llama.cpp keeps the thought
            message["content"] = ""
    elif syntax.has_headers:  # clients send null, and the template tests only for the key
        message.pop("thinking", None)
    if message["role"] == "tool" and message.get("tool_name"):  # Ollama's word for it
        message.setdefault("name", message["tool_name"])
    return message


def _with_results(message: Message, results: list[Message], syntax: Syntax) -> Iterator[Message]:
    """Gemma 4's template names a result by its call's id, and harmony's by the one call before it."""
    calls = [call | {"id": call.get("id") or f"call_{at}"} for at, call in enumerate(message["tool_calls"])]
    if len(results) > len(calls):
        raise BankmlError(
            f"there are more tool results ({len(results)}) than calls before them ({len(calls)})"
        )
    if len(calls) > _MAX_CALLS:
        raise BankmlError(f"a message has {len(calls):,} tool_calls; the limit is {_MAX_CALLS}")
    pairs = list(_pairs(calls, results))
    if not syntax.has_headers or len(pairs) < len(calls):
        yield message | {"tool_calls": calls}
        yield from (result | {"tool_call_id": call["id"]} for call, result in pairs)
        return
    for call, result in pairs:
        yield from (message | {"tool_calls": [call]}, result)
        message = {"role": "assistant", "content": ""}


def _pairs(calls: list[Message], results: list[Message]) -> Iterator[tuple[Message, Message]]:
    """By id. Ollama's clients send none, and then it goes by name, or else by order."""
    waiting = list(calls)
    for result in results:
        by_id = (at for at, call in enumerate(waiting) if call["id"] == result.get("tool_call_id"))
        names = (call.get("function", call)["name"] for call in waiting)
        by_name = (at for at, name in enumerate(names) if name == result.get("name"))
        yield waiting.pop(next(chain(by_id, by_name), 0)), result
