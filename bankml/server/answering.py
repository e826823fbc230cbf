"""One request on the worker's thread, whichever API it came through."""

import math
import time
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from bankml.engine import Engine, Reply
from bankml.engine.generation import Listener
from bankml.engine.receipt import answer_sha256, plain_request
from bankml.errors import BankmlError
from bankml.server.errors import RefusalError
from bankml.server.shelf import Offered, Shelf, changed
from bankml.server.worker import Job
from bankml.text.messages import checked_messages, checked_tools
from bankml.text.sampling import LogProbabilities
from bankml.text.tool_calls import END_THINK, PYTHON_STYLE, THINK, Splitter, ToolCall, as_python, style_of

# Waking the server's thread for every token would take a core from a fast model's kernels.
_SECONDS_BETWEEN_PIECES = 0.04
_PROMPT_END_TOKENS = 4


@dataclass(frozen=True)
class Ask:
    """With neither `messages` nor a `prompt`, it only loads the model, or unloads it."""

    model: Offered
    messages: Any = None
    prompt: str | list[int] | None = None
    tools: Any = None
    options: dict[str, Any] = field(default_factory=dict)  # of Engine.stream
    variables: dict[str, Any] = field(default_factory=dict)  # for the template
    separates_thinking: bool = False
    context: int | None = None
    keep_seconds: float = math.inf


@dataclass
class Piece:
    """`scores` has a token's text, bytes, log-probability and rivals, for each token since the last piece."""

    content: str = ""
    thinking: str = ""
    scores: list[dict[str, Any]] = field(default_factory=list)

    def add(self, other: "Piece") -> None:
        self.content += other.content
        self.thinking += other.thinking
        self.scores += other.scores


@dataclass(frozen=True)
class Ending:
    load_seconds: float
    reply: Reply | None = None
    calls: tuple[ToolCall, ...] = ()
    receipt: dict[str, Any] | None = None


def answer(shelf: Shelf, ask: Ask, job: Job) -> None:
    """Sends an empty Piece once the request is found sound, then more Pieces, then an Ending."""
    has_input = ask.messages is not None or ask.prompt is not None
    if not has_input and not ask.keep_seconds:
        if shelf.loaded and shelf.loaded.offered == ask.model:
            shelf.unload()
        return job.send(Ending(0))
    started = time.perf_counter()
    shelf.ready(ask.model)
    try:
        ending = Ending(time.perf_counter() - started)
        ending = _generate(shelf, ask, job, ending) if has_input else ending
    finally:
        shelf.keep_for(ask.keep_seconds)
    return job.send(ending)


def _generate(shelf: Shelf, ask: Ask, job: Job, ending: Ending) -> Ending:
    assert shelf.loaded is not None
    engine, file = shelf.loaded.engine, shelf.loaded.file
    ids, splitter, markers = _prompt(engine, ask)
    whole, pending, due = Piece(), Piece(), 0.0

    def on_step(score: LogProbabilities | None) -> None:
        job.raise_if_cancelled()
        if file.has_changed():
            raise changed(ask.model)
        if score and score.token not in engine.tokenizer.end_of_generation:
            rivals = [_scored(engine, *rival) for rival in score.top]
            pending.scores.append(
                _scored(engine, score.token, score.log_probability) | {"top_logprobs": rivals}
            )

    def send() -> None:
        nonlocal pending, due
        if pending != Piece():
            whole.add(Piece(pending.content, pending.thinking))
            job.send(pending)
            pending, due = Piece(), time.monotonic() + _SECONDS_BETWEEN_PIECES

    request = plain_request(ask.prompt if ask.messages is None else ask.messages, ask.tools)
    options = ask.options | {"max_tokens": _room(engine, ask, len(ids))}
    stream = engine._generate(ids, options, request, ask.variables, Listener(on_step, markers))
    job.send(Piece())
    for text in stream:
        for channel, part in splitter.push(text):
            pending.add(Piece(**{channel: part}))  # type: ignore[arg-type]
        if time.monotonic() >= due:
            send()
    for channel, part in splitter.finish():
        pending.add(Piece(**{channel: part}))  # type: ignore[arg-type]
    send()
    reply, calls = stream.finish(), tuple(splitter.calls)
    said = {"content": whole.content, "thinking": whole.thinking, "tool_calls": [c._asdict() for c in calls]}
    receipt = replace(reply.receipt, answer_sha256=answer_sha256(said))
    return replace(ending, reply=reply, calls=calls, receipt=asdict(receipt))


def _prompt(engine: Engine, ask: Ask) -> tuple[list[int], Splitter, tuple[str, ...]]:
    """Its ids, what splits the reply, and the control tokens that the splitter must be shown."""
    if ask.messages is None:
        assert ask.prompt is not None
        return engine._completion_ids(ask.prompt, special=True), Splitter(None, set(), False, False), ()
    template, tools = engine._text.template, checked_tools(ask.tools)
    messages, source = checked_messages(ask.messages), template.source(bool(tools))
    if (style := style_of(source)) is None and tools:
        raise RefusalError(400, "this model's template takes no tools that bankml knows", field="tools")
    if ask.separates_thinking and THINK not in source and END_THINK not in source:
        raise RefusalError(400, "this model's template has no thinking", field="think")
    for message in messages:
        if thinking := message.pop("thinking", None):
            message["reasoning_content"] = thinking
        if message.get("tool_calls") and "tool_calls" not in source:
            if style is not PYTHON_STYLE:
                raise RefusalError(400, "this model's template would drop tool_calls", field="messages")
            message["content"] += as_python(message.pop("tool_calls"))
    ids = engine._chat_ids(messages, tools, False, ask.variables)
    names = {_tool_name(tool) for tool in tools or ()}
    is_thinking = engine.tokenizer.decode(ids[-_PROMPT_END_TOKENS:]).rstrip().endswith(THINK)
    style = style if tools else None
    markers = (THINK, END_THINK) * ask.separates_thinking + ((style.opening, style.closing) if style else ())
    return ids, Splitter(style, names, ask.separates_thinking, is_thinking), markers


def _tool_name(tool: dict[str, Any]) -> str:
    function = tool.get("function")
    if tool.get("type", "function") != "function" or not isinstance(function, dict):
        raise RefusalError(400, "only tools of the type 'function' are implemented", field="tools")
    if function.get("strict"):
        raise RefusalError(400, "a tool's 'strict' is not implemented", field="tools")
    if not isinstance(name := function.get("name"), str):
        raise BankmlError("each tool's function needs a name")
    return name


def _room(engine: Engine, ask: Ask, prompt_tokens: int) -> Any:
    context, asked = min(engine.context, ask.context or engine.context), ask.options.get("max_tokens")
    if prompt_tokens >= context:
        message = f"the prompt has {prompt_tokens:,} tokens, and the context is {context:,}; nothing is cut"
        raise RefusalError(400, message, "context_length_exceeded", "messages")
    return min(asked, context - prompt_tokens) if asked else context - prompt_tokens


def _scored(engine: Engine, token: int, log_probability: float) -> dict[str, Any]:
    spelling = engine.tokenizer.token_bytes(token)
    finite = max(log_probability, -9999.0)  # OpenAI's stand-in, as JSON has no infinity
    return {"token": spelling.decode(errors="replace"), "logprob": finite, "bytes": list(spelling)}
