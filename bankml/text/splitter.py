"""Tells a reply's thinking and tool calls from its content, as the reply arrives."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal, Protocol

from bankml.text.stream import may_start
from bankml.text.syntax import Syntax, Thought
from bankml.text.tool_calls import Schemas, Style, ToolCall, calls_in

Part = tuple[str, str]  # "thinking" or "content", and text
Start = Literal["opening", "thinking", "content"]  # at "opening", the reply may yet open a thought

_MESSAGE, _END = "<|message|>", "<|end|>"
_HEADER_STARTS = "<|start|>", "<|channel|>", "<|constrain|>", _MESSAGE, "to="


class Splitter(Protocol):
    """What may yet be a marker or a call is held back. A bad call, or an unoffered tool's, stays content."""

    calls: list[ToolCall]  # complete after `finish`
    markers: tuple[str, ...]  # the control tokens that it must be shown

    def push(self, text: str) -> Iterator[Part]: ...

    def finish(self) -> Iterator[Part]: ...


def splitter_of(syntax: Syntax, tools: Schemas, start: Start = "opening", separates: bool = True) -> Splitter:
    """Unless it `separates` them, thoughts stay in the content with their markers."""
    style = syntax.calls if tools else None
    if syntax.has_headers:
        return _Harmony(style, tools, start, separates)
    return _Tagged(syntax.thought if separates else None, style, tools, start)


def _cut(held: str, markers: Sequence[str], is_last: bool) -> tuple[str, str, str]:
    """The text before the first marker, the marker, and the rest. It waits if a longer one may yet win."""
    certain = len(held) if is_last else min((may_start(each, held) for each in markers), default=len(held))
    found = [(at, -len(each), each) for each in markers if 0 <= (at := held.find(each)) < certain]
    at, _, marker = min(found, default=(certain, 0, ""))
    return held[:at], marker, held[at + len(marker) :]


class _Tagged:
    """For a reply in which markers enclose the thought and each call. Calls come last."""

    def __init__(self, thought: Thought | None, style: Style | None, tools: Schemas, start: Start) -> None:
        self._thought, self._style, self._tools, self._held = thought, style, tools, ""
        self._state: str = start if thought else "content"
        self._has_spoken = False
        self.calls: list[ToolCall] = []
        self.markers: tuple[str, ...] = (style.opening, style.closing) if style else ()
        # For the two states that give text: the state that each marker leads to.
        call = {style.opening: "calls"} if style and style.opening else {}
        self._exits = {"content": dict(call)}
        if thought:
            self.markers += thought.opening, thought.closing, *thought.strays
            closings = dict.fromkeys([thought.closing, thought.padding + thought.closing], "closed")
            self._exits["thinking"] = closings | (call if thought.ends_at_call else {})
            self._exits["content"] |= dict.fromkeys(thought.strays, "content")
            self._exits["content"] |= {thought.opening: "opened"} if thought.recurs else {}

    def push(self, text: str) -> Iterator[Part]:
        self._held += text
        return self._advance(is_last=False)

    def finish(self) -> Iterator[Part]:
        yield from self._advance(is_last=True)
        if rest := self._take_calls() if self._state == "calls" else "":
            yield "content", rest

    def _advance(self, is_last: bool) -> Iterator[Part]:
        while self._state != "calls" and self._reaches_text(is_last):
            channel, exits = self._state, self._exits[self._state]
            text, marker, self._held = _cut(self._held, list(exits), is_last)
            if text:
                self._has_spoken |= channel == "content"
                yield channel, text
            if not marker:
                return
            self._state = exits[marker]
            self._held = marker + self._held if self._state == "calls" else self._held

    def _reaches_text(self, is_last: bool) -> bool:
        """Passes a thought's opening and the space after a marker. False if there is no text to give yet."""
        if self._state == "opening":
            assert self._thought is not None
            opening, start = self._thought.opening, self._held.lstrip()
            if start.startswith(opening):
                self._state, self._held = "opened", start.removeprefix(opening)
            elif is_last or not opening.startswith(start):
                self._state = "content"
        if self._state in ("opened", "closed") and (rest := self._held.lstrip()):
            self._state, self._held = "thinking" if self._state == "opened" else "content", rest
        if self._state == "content" and self._style and not self._style.opening and not self._has_spoken:
            if not (start := self._held.lstrip()):
                return is_last
            self._state = "calls" if start.startswith("{") else "content"
        return self._state in self._exits

    def _take_calls(self) -> str:
        style, left = self._style, []
        assert style is not None
        for block in self._held.split(style.opening)[1:] if style.opening else [self._held]:
            inside, _, after = block.partition(style.closing) if style.closing else (block, "", "")
            calls = calls_in(inside, style, self._tools)
            self.calls += calls
            left.append(after.strip() if calls else style.opening + block)
        return "".join(left)


class _Harmony:
    """For a series of messages, HEADER<|message|>BODY<|end|>. A header has a channel, and may name a tool."""

    def __init__(self, style: Style | None, tools: Schemas, start: Start, separates: bool) -> None:
        self._style, self._tools, self._separates = style, tools, separates
        self._state: str = start
        self._held, self._call = "", ""
        self.calls: list[ToolCall] = []
        self.markers: tuple[str, ...] = *_HEADER_STARTS, _END

    def push(self, text: str) -> Iterator[Part]:
        self._held += text
        return (part for part in self._advance(is_last=False) if part[1])

    def finish(self) -> Iterator[Part]:
        """A header that is cut short has no text to give."""
        return (part for part in self._advance(is_last=True) if part[1])

    def _advance(self, is_last: bool) -> Iterator[Part]:
        while True:
            if self._state == "opening":
                yield from self._read_header(is_last)
            if self._state == "opening":
                return
            text, end, self._held = _cut(self._held, [_END], is_last)
            if self._state == "call":
                self._call += text
                yield "content", self._take_call() if end or is_last else ""
            elif self._state == "thinking" and not self._separates:
                yield "content", text + end
            else:
                yield self._state, text
            if not end:
                return
            self._state = "opening"

    def _read_header(self, is_last: bool) -> Iterator[Part]:
        start = self._held.lstrip()
        if not start.startswith(_HEADER_STARTS):
            if is_last or not any(each.startswith(start) for each in _HEADER_STARTS):
                self._state = "content"  # the model left the header out
            return
        header, marker, body = self._held.partition(_MESSAGE)
        if not marker:
            return
        header, self._held = header.removeprefix("<|start|>assistant") + marker, body
        if re.search(r"\bto=(?!assistant\b)", header):
            self._state, self._call = "call", header
        elif header.rpartition("<|channel|>")[2].lstrip().startswith("analysis"):
            self._state = "thinking"
            yield "content", "" if self._separates else header
        else:
            self._state = "content"

    def _take_call(self) -> str:
        style = self._style
        calls = calls_in(self._call.partition(style.opening)[2], style, self._tools) if style else []
        self.calls += calls
        return "" if calls else self._call
