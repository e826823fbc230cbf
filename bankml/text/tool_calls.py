"""Tells a reply's thinking and tool calls from its content, as the reply arrives."""

import ast
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from bankml.errors import BankmlError
from bankml.text.messages import plain_data
from bankml.text.stream import may_start

THINK, END_THINK = "<think>", "</think>"
_MAX_PYTHON_CHARACTERS = 100_000  # Python's parser is not meant for text of any size


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Style:
    """How a family of models writes calls. Without an `opening`, the whole reply is one."""

    sign: str  # in its chat template
    opening: str
    closing: str
    parse: Callable[[str], list[ToolCall]]


def _from_json(text: str) -> list[ToolCall]:
    call = json.loads(text)
    return [ToolCall(call["name"], call.get("arguments", call.get("parameters", {})))]


def _from_python(text: str) -> list[ToolCall]:
    """A list of calls with keywords, such as [weather(city="Oslo")]. It is parsed, and never run."""

    class JsonConstants(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.Constant:
            return ast.Constant({"true": True, "false": False, "null": None}[node.id])

    calls: Any = ast.parse(text[:_MAX_PYTHON_CHARACTERS].strip(), mode="eval").body
    if any(call.args or not all(word.arg for word in call.keywords) for call in calls.elts):
        raise ValueError("an argument has no name")
    return [
        ToolCall(
            ast.unparse(call.func),
            {word.arg: ast.literal_eval(JsonConstants().visit(word.value)) for word in call.keywords},
        )
        for call in calls.elts
    ]


PYTHON_STYLE = Style("List of tools:", "<|tool_call_start|>", "<|tool_call_end|>", _from_python)
STYLES = (
    Style("<tool_call>", "<tool_call>", "</tool_call>", _from_json),  # Qwen and Bonsai
    PYTHON_STYLE,  # LFM2
    Style('"parameters": dictionary', "", "", _from_json),  # Llama 3
)


def style_of(template: str) -> Style | None:
    return next((style for style in STYLES if style.sign in template), None)


def as_python(calls: list[dict[str, Any]]) -> str:
    """Earlier calls as LFM2 wrote them, for its templates that leave `tool_calls` out."""
    written = []
    for function in (call.get("function", call) for call in calls):
        if not isinstance(arguments := function["arguments"], dict):
            raise BankmlError(f"the arguments of the call to {function['name']!r} must be an object")
        keywords = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in arguments.items())
        written.append(f"{function['name']}({', '.join(keywords)})")
    return f"{PYTHON_STYLE.opening}[{', '.join(written)}]{PYTHON_STYLE.closing}"


class Splitter:
    """`push` and `finish` yield ("thinking" or "content", text). What may yet be a call is held back."""

    def __init__(self, style: Style | None, tool_names: set[str], thinks: bool, is_thinking: bool) -> None:
        """`is_thinking` says that the prompt has already opened the thought."""
        self._style, self._tool_names, self._held = style, tool_names, ""
        self._state = "content" if not thinks else "thinking" if is_thinking else "opening"
        self._has_spoken = False
        self.calls: list[ToolCall] = []

    def push(self, text: str) -> Iterator[tuple[str, str]]:
        self._held += text
        if self._state == "opening" and not THINK.startswith(start := self._held.lstrip()):
            self._state = "thinking" if start.startswith(THINK) else "content"
            self._held = start.removeprefix(THINK) if self._state == "thinking" else self._held
        if self._state == "thinking":
            yield from self._until(END_THINK, "thinking", "thought")
        if self._state == "thought" and (rest := self._held.removeprefix(END_THINK).lstrip()):
            self._state, self._held = "content", rest
        if self._state == "content":
            yield from self._content()

    def finish(self) -> Iterator[tuple[str, str]]:
        """Text that is not a well-formed call of an offered tool stays content."""
        if self._state == "calls":
            self._held = self._take_calls()
        if self._state != "thought":
            yield from self._release(len(self._held), "thinking" if self._state == "thinking" else "content")

    def _content(self) -> Iterator[tuple[str, str]]:
        if self._style and self._style.opening:
            yield from self._until(self._style.opening, "content", "calls")
        elif self._style and not self._has_spoken and self._held.lstrip()[:1] in ("", "{"):
            self._state = "calls" if self._held.strip() else "content"
        else:
            self._has_spoken = True
            yield from self._release(len(self._held), "content")

    def _until(self, marker: str, channel: str, then: str) -> Iterator[tuple[str, str]]:
        if (at := self._held.find(marker)) >= 0:
            self._state = then
        yield from self._release(at if at >= 0 else may_start(marker, self._held), channel)

    def _release(self, count: int, channel: str) -> Iterator[tuple[str, str]]:
        text, self._held = self._held[:count], self._held[count:]
        if text:
            yield channel, text

    def _take_calls(self) -> str:
        style, left = self._style, []
        assert style is not None
        for block in self._held.split(style.opening)[1:] if style.opening else [self._held]:
            inside, _, after = block.partition(style.closing) if style.closing else (block, "", "")
            calls = self._parsed(style, inside)
            self.calls += calls
            left.append(after.strip() if calls else style.opening + block)
        return "".join(left)

    def _parsed(self, style: Style, text: str) -> list[ToolCall]:
        try:
            calls = [ToolCall(name, plain_data(arguments, "a call")) for name, arguments in style.parse(text)]
            json.dumps(calls, allow_nan=False)
            is_sound = all(name in self._tool_names and type(arguments) is dict for name, arguments in calls)
        except (ValueError, SyntaxError, LookupError, TypeError, AttributeError, RecursionError, MemoryError):
            return []
        except BankmlError:  # nested too deeply, or not JSON's data
            return []
        return calls if is_sound else []
