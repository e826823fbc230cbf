"""A conversation as the prompt that the model was trained on, through the file's own template."""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jinja2

from bankml.errors import BankmlError
from bankml.text.checks import checked_text
from bankml.text.length import PromptTooLongError, refuse_far_too_long
from bankml.text.markers import grouped
from bankml.text.messages import checked_messages, checked_tools, plain_data, thought_of
from bankml.text.sandbox import compile_template, render_template
from bankml.text.syntax import syntax_of
from bankml.text.tokenizer import Tokenizer
from bankml.text.turns import fitted_messages, fitted_tools, is_continued, marked, opened, prefilled, unpacked

Messages = Sequence[Mapping[str, Any]]

_DEFAULT_KEY = "tokenizer.chat_template"
_TOOL_USE_KEY = "tokenizer.chat_template.tool_use"


def template_source(metadata: Mapping[str, Any], with_tools: bool) -> str:
    """Empty if the file has none."""
    keys = (_TOOL_USE_KEY, _DEFAULT_KEY) if with_tools else (_DEFAULT_KEY, _TOOL_USE_KEY)
    return next((checked_text(metadata[key], key) for key in keys if metadata.get(key)), "")


class ChatTemplate:
    """A missing or broken template is an error only when it is used, so base models still load."""

    def __init__(self, metadata: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        self._sources = {key: metadata[key] for key in (_DEFAULT_KEY, _TOOL_USE_KEY) if metadata.get(key)}
        self._compiled: dict[str, jinja2.Template] = {}
        self._tokenizer = tokenizer
        self._disguise = _Disguise(tokenizer.control_texts)

    def render(
        self,
        messages: Messages,
        tools: Messages | None = None,
        add_generation_prompt: bool = True,
        **variables: Any,
    ) -> str:
        """The prompt's text. `variables` are the template's own switches, such as `enable_thinking`."""
        return self._render(_inputs(messages, tools, add_generation_prompt, variables))

    def encode(
        self,
        messages: Messages,
        tools: Messages | None = None,
        add_generation_prompt: bool = True,
        special: bool = False,
        **variables: Any,
    ) -> list[int]:
        """The prompt's ids, with one BOS if the model takes one.

        Only the template can write control tokens. Their text in a message, a tool or a variable stays
        text, unless `special`.
        """
        inputs = _inputs(messages, tools, add_generation_prompt, variables)
        return self._ids(self._render(inputs if special else _map_strings(self._disguise.put_on, inputs)))

    def source(self, with_tools: bool) -> str:
        if not self._sources:
            raise BankmlError(
                f"this model has no chat template ({_DEFAULT_KEY}); it may be a base model, which "
                "continues plain text"
            )
        return template_source(self._sources, with_tools)

    def _prompt(
        self, messages: Any, tools: Any, special: bool, variables: dict[str, Any], context: int | None = None
    ) -> list[int]:
        """The ids that a reply follows. Unlike `encode`, it continues an assistant's last message, keeps the
        thoughts and tool calls that the template would overlook, and is quick to refuse what cannot fit.
        """
        if context and isinstance(messages, list | tuple) and len(messages) > context:
            raise PromptTooLongError(context)
        inputs = _inputs(messages, tools, variables.get("add_generation_prompt", True), variables)
        continues = is_continued(inputs["messages"], inputs.pop("continue_final_message", None))
        syntax = syntax_of(source := self.source(bool(inputs["tools"])))
        inputs["messages"] = [unpacked(message, syntax) for message in inputs["messages"]]
        inputs["tools"] = fitted_tools(inputs["tools"], syntax)
        inputs = inputs if special else _map_strings(self._disguise.put_on, inputs)
        *earlier, last = turns = inputs["messages"]
        mark, has_begun = "", continues and bool(last["content"] or thought_of(last))
        is_prefilled = has_begun and bool(earlier and syntax.prefill) and last["role"] == "assistant"
        if is_prefilled or (continues and earlier and not has_begun):
            turns, inputs["add_generation_prompt"] = earlier, True
        elif continues:  # the template writes the whole turn, and is cut where the message ends
            mark = f"{secrets.randbelow(10**24):024}"
            turns, inputs["add_generation_prompt"] = [*earlier, marked(last, mark)], False
        prompt = self._render(inputs | {"messages": fitted_messages(turns, source)})
        prompt = opened(prompt, syntax) if inputs["add_generation_prompt"] else prompt
        prompt = prefilled(prompt, last, syntax) if is_prefilled else prompt
        if mark:
            if mark not in prompt:
                raise BankmlError("this model's template drops the last message, so it cannot be continued")
            prompt = prompt[: prompt.index(mark)]
        if context:
            refuse_far_too_long(self._tokenizer, [self._disguise.take_off(prompt)], context)
        return self._ids(prompt)

    def _ids(self, prompt: str) -> list[int]:
        tokenizer, ids = self._tokenizer, list[int]()
        for part in tokenizer.partition(prompt, special=True):
            ids += (
                [part] if isinstance(part, int) else tokenizer.encode_message(self._disguise.take_off(part))
            )
        return tokenizer.with_bos(ids)

    def _render(self, inputs: dict[str, Any]) -> str:
        if (source := self.source(bool(inputs["tools"]))) not in self._compiled:
            self._compiled[source] = compile_template(source)
        if "developer" not in source:  # OpenAI's newer name for the system role
            for message in inputs["messages"]:
                message["role"] = "system" if message["role"] == "developer" else message["role"]
        markers = {
            name: "" if token is None else self._tokenizer.token_bytes(token).decode(errors="replace")
            for name, token in (("bos_token", self._tokenizer.bos), ("eos_token", self._tokenizer.eos))
        }
        prompt = render_template(self._compiled[source], {"documents": None} | markers | inputs)
        return checked_text(prompt, "the rendered prompt")


def _inputs(messages: Any, tools: Any, add_generation_prompt: bool, variables: Any) -> dict[str, Any]:
    return plain_data(variables, "the template's variables") | {
        "messages": checked_messages(messages),
        "tools": checked_tools(tools),
        "add_generation_prompt": bool(add_generation_prompt),
    }


def _map_strings(change: Callable[[str], str], data: Any) -> Any:
    if isinstance(data, dict):
        return {_map_strings(change, key): _map_strings(change, value) for key, value in data.items()}
    if isinstance(data, list):
        return [_map_strings(change, item) for item in data]
    return change(data) if isinstance(data, str) else data


class _Disguise:
    """Carries control tokens' text through a template unrecognised, by replacing the first character.

    The stand-in is a secret number and the character's code. Digits survive JSON, repr and case changes.
    """

    def __init__(self, control_texts: Sequence[str]) -> None:
        self._markers = grouped(control_texts)
        self._secret = f"{secrets.randbelow(10**24):024}"
        # Two strings that the template joins must not add up to a token either.
        self._beginnings = {
            text[:end]
            for text in control_texts
            if not text[0].isalnum()
            for end in range(1, min(len(text), 64))
        }
        self._first_characters = {text[0] for text in control_texts}

    def put_on(self, text: str) -> str:
        if not any(character in text for character in self._first_characters):
            return text
        end = len(text.rstrip())
        starts = {at for at in range(max(0, end - 64), end) if text[at:end] in self._beginnings}
        starts |= {at for markers in self._markers for at in markers.starts(text, may_overlap=True)}
        pieces, done = [], 0
        for at in sorted(starts):
            pieces.append(f"{text[done:at]}{self._secret}{ord(text[at]):07}")
            done = at + 1
        return "".join(pieces) + text[done:]

    def take_off(self, text: str) -> str:
        return re.sub(self._secret + "([0-9]{7})", lambda match: chr(int(match[1])), text)
