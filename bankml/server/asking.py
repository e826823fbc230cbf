"""A request, whichever API it came through, and the prompts that it comes to."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from bankml.engine import Engine
from bankml.engine.receipt import plain_request
from bankml.errors import BankmlError
from bankml.server.errors import RefusalError
from bankml.server.registry import Served
from bankml.text.chat import template_source
from bankml.text.checks import checked_ids
from bankml.text.length import PromptTooLongError, refuse_far_too_long
from bankml.text.messages import checked_messages, checked_tools, thought_of
from bankml.text.replies import reply_start
from bankml.text.splitter import Splitter, splitter_of
from bankml.text.syntax import PLAIN, THINKING, syntax_of
from bankml.text.turns import is_continued

Completion = str | list[int | str]  # text, or token ids among which there may be text


@dataclass(frozen=True)
class Ask:
    """With neither `messages` nor `prompts`, it only loads the model, or unloads it."""

    model: Served
    messages: Any = None
    prompts: tuple[Completion, ...] = ()
    tools: Any = None
    options: dict[str, Any] = field(default_factory=dict)  # of Engine.stream
    variables: dict[str, Any] = field(default_factory=dict)  # for the template
    thinks: bool | None = None  # True needs a template with thinking; None turns it on where there is one
    separates_thinking: bool = True
    earlier_ids: list[int] = field(default_factory=list)  # go before the messages
    copies: int = 1  # replies to each prompt
    echo: bool = False
    most_calls: int | None = None
    uses_cache: bool = True
    context: int | None = None
    keep_seconds: float = math.inf
    ignored_options: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    request: Any  # for the receipt, as are `switches`
    switches: dict[str, Any]
    new_splitter: Callable[[], Splitter]
    echoed: tuple[str, str] = ("", "")  # content and thinking
    added: int = 0  # tokens at the start that are not in the echoed text


def prompts_of(engine: Engine, ask: Ask) -> Iterator[Prompt]:
    context = min(engine.context, ask.context or engine.context)
    completions = (_completion(engine, ask, each) for each in ask.prompts)
    for prompt in completions if ask.prompts else [_chat(engine, ask)]:
        if (tokens := len(prompt.ids)) >= context:
            message = f"the prompt has {tokens:,} tokens, and the context is {context:,}; nothing is cut"
            field = "prompt" if ask.prompts else "messages"
            raise RefusalError(400, message, "context_length_exceeded", field)
        if not tokens:
            raise RefusalError(400, "the prompt has no tokens", field="prompt")
        yield prompt


def _completion(engine: Engine, ask: Ask, given: Completion) -> Prompt:
    tokenizer, parts = engine.tokenizer, [given] if isinstance(given, str) else given
    if len(parts) > engine.context:
        raise PromptTooLongError(engine.context)
    refuse_far_too_long(tokenizer, (part for part in parts if isinstance(part, str)), engine.context)
    own: list[int] = []
    for part in parts:
        own += tokenizer.encode(part, special=True) if isinstance(part, str) else [part]
    ids = checked_ids(tokenizer.with_bos(own) if isinstance(parts[0], str) else own, tokenizer.size)
    text = given if isinstance(given, str) else tokenizer.decode(own) if ask.echo else ""
    syntax = syntax_of(template_source(engine.file.metadata, False)) if ask.thinks else PLAIN
    syntax = THINKING if ask.thinks and not syntax.thought else syntax
    splitter = partial(splitter_of, syntax, {}, reply_start(syntax, tokenizer, ids))
    request, echoed = given if isinstance(given, str) else ids, (text if ask.echo else "", "")
    return Prompt(ids, request, {}, splitter, echoed, len(ids) - len(own))


def _chat(engine: Engine, ask: Ask) -> Prompt:
    tools = checked_tools(ask.tools)
    syntax, schemas = syntax_of(engine.template.source(bool(tools))), dict(map(_schema, tools or ()))
    if tools and not syntax.calls:
        raise RefusalError(400, "this model's template takes no tools that bankml knows", field="tools")
    if ask.thinks and not syntax.thought:
        raise RefusalError(400, "this model's template has no thinking", field="think")
    thinks = syntax.thought and ask.thinks is not False
    variables = ({"enable_thinking": True} if thinks else {}) | ask.variables
    ids = engine.chat_ids(ask.messages, tools, False, variables)
    switches = variables
    if earlier := checked_ids(ask.earlier_ids, engine.tokenizer.size):
        ids, switches = earlier + ids[engine.tokenizer.add_bos :], variables | {"context": earlier}
    (last,) = checked_messages(ask.messages[-1:])
    continues = is_continued([last], variables.get("continue_final_message"))
    echoed = (last["content"], thought_of(last)) if continues and ask.echo else ("", "")
    start = reply_start(syntax, engine.tokenizer, ids, last if continues else None)
    splitter = partial(splitter_of, syntax, schemas, start, ask.separates_thinking)
    return Prompt(ids, plain_request(ask.messages, tools), switches, splitter, echoed)


def _schema(tool: dict[str, Any]) -> tuple[str, Any]:
    function = tool.get("function")
    if (tool.get("type") or "function") != "function" or not isinstance(function, dict):
        raise RefusalError(400, "only tools of the type 'function' are implemented", field="tools")
    if function.get("strict"):
        raise RefusalError(400, "a tool's 'strict' is not implemented", field="tools")
    if not isinstance(name := function.get("name"), str):
        raise BankmlError("each tool's function needs a name")
    return name, function.get("parameters")
