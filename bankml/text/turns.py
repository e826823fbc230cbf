"""Fits earlier thoughts and tool calls to a template, and finds the message that is to be continued."""

import re
from typing import Any

from bankml.errors import BankmlError
from bankml.text.messages import thought_of
from bankml.text.splitter import END_THINK, THINK
from bankml.text.tool_calls import PYTHON_STYLE, as_python, style_of

Message = dict[str, Any]
_READS_THOUGHTS = re.compile(r"""reasoning_content|\.thinking\b|["']thinking["']""")


def can_think(source: str) -> bool:
    return THINK in source or END_THINK in source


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


def ends_in_thought(last: Message) -> bool:
    content = last["content"]
    return content.rfind(THINK) > content.rfind(END_THINK) if content else bool(thought_of(last))


def marked(last: Message, mark: str) -> Message:
    """With `mark` where the model is to go on, which is in the thought if there is nothing after it."""
    if not last["content"] and (thought := thought_of(last)):
        return last | {"reasoning_content": thought + mark}
    return last | {"content": last["content"] + mark}


def fitted(message: Message, source: str) -> Message:
    """Puts a thought and tool calls where this template reads them, which may be in the content."""
    message = dict(message)
    if message.get("tool_calls") and "tool_calls" not in source:
        if style_of(source) is not PYTHON_STYLE:
            raise BankmlError("this model's template would drop the tool_calls in these messages")
        message["content"] += as_python(message.pop("tool_calls"))
    if thought := thought_of(message):
        message |= {"reasoning_content": thought, "thinking": thought}
        if can_think(source) and not _READS_THOUGHTS.search(source):
            message["content"] = f"{THINK}{thought}{END_THINK}{message['content']}"
    if message["role"] == "tool" and message.get("tool_name"):  # Ollama's word for it
        message.setdefault("name", message["tool_name"])
    return message
