"""Tells a reply's thinking and tool calls from its content, as the reply arrives."""

from collections.abc import Iterator

from bankml.text.stream import may_start
from bankml.text.tool_calls import Schemas, Style, ToolCall, calls_in

THINK, END_THINK = "<think>", "</think>"


class Splitter:
    """`push` and `finish` yield ("thinking" or "content", text). What may yet be a call is held back."""

    def __init__(self, style: Style | None, tools: Schemas, thinks: bool, is_thinking: bool) -> None:
        """`is_thinking` says that the prompt has already opened the thought."""
        self._style, self._tools, self._held = style, tools, ""
        self._state = "content" if not thinks else "thinking" if is_thinking else "opening"
        self._has_spoken = False
        self.calls: list[ToolCall] = []

    def push(self, text: str) -> Iterator[tuple[str, str]]:
        self._held += text
        if self._state == "opening" and not THINK.startswith(start := self._held.lstrip()):
            self._state = "opened" if start.startswith(THINK) else "content"
            self._held = start.removeprefix(THINK) if self._state == "opened" else self._held
        if self._state == "opened" and (rest := self._held.lstrip()):
            self._state, self._held = "thinking", rest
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
        if self._state not in ("opened", "thought"):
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
            calls = calls_in(inside, style, self._tools)
            self.calls += calls
            left.append(after.strip() if calls else style.opening + block)
        return "".join(left)
