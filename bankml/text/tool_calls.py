"""The ways in which models write tool calls, and which of them a chat template teaches."""

import ast
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from bankml.errors import BankmlError
from bankml.text.messages import plain_data
from bankml.text.sandbox import compile_template, render_template

Schemas = Mapping[str, Any]  # each offered tool's parameters, by its name
_MAX_PYTHON_CHARACTERS = 1_000_000
_STRING_OR_NAME = re.compile(
    r"""(?P<raw>\br)?(?P<quote>"{3}|'{3}|["'])(?P<body>(?:\\.|(?!(?P=quote))[^\\])*+)(?P=quote)"""
    r"""|(?<![^\s,(\[])(?P<name>[^\s,()\[\]{}="']++)(?=\s*[(=])""",
    re.DOTALL,
)
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|x[0-9a-fA-F]{2}|.)", re.DOTALL)
_ESCAPED = dict(zip("nrtbf\\/'\"", "\n\r\t\b\f\\/'\"", strict=True))
_CONSTANTS = {"true": True, "false": False, "null": None}
_GEMMA_PART = re.compile(
    r"""<\|"\|>(?P<string>.*?)<\|"\|>"""
    r"""|(?<=[{,])\s*+(?:"(?P<double>[^"]*+)"|'(?P<single>[^']*+)'|(?P<bare>[^:,{}\[\]<]++))(?=:)"""
    r"|\bNone\b",  # as the template prints null
    re.DOTALL,
)


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Style:
    """How a family of models writes calls. Without an `opening`, the whole reply is one."""

    opening: str
    closing: str
    parse: Callable[[str, Schemas], list[ToolCall]]


def _from_json(text: str, _: Schemas) -> list[ToolCall]:
    call = json.loads(text, strict=False)  # models leave raw newlines in strings
    arguments = call.get("arguments", call.get("parameters", {}))
    arguments = json.loads(arguments, strict=False) if isinstance(arguments, str) else arguments
    return [ToolCall(call["name"], arguments)]


def _from_python(text: str, _: Schemas) -> list[ToolCall]:
    """A list of calls with keywords, such as [weather(city="Oslo")]. It is parsed, and never run."""
    names: dict[str, str] = {}

    def valid(match: re.Match[str]) -> str:
        """Python itself takes no name like get-weather or from, nor a raw newline in a string."""
        if match["name"]:
            names[stand_in := f"_{len(names)}"] = match["name"]
            return stand_in
        return repr(match["body"] if match["raw"] else _unescaped(match["body"]))

    if len(text) > _MAX_PYTHON_CHARACTERS:
        raise ValueError("too long for Python's parser")
    body: Any = ast.parse(_STRING_OR_NAME.sub(valid, text).strip(), mode="eval").body
    calls: list[Any] = body.elts if isinstance(body, ast.List) else [body]
    if any(call.args for call in calls):
        raise ValueError("an argument has no name")
    return [
        ToolCall(names[call.func.id], {names[word.arg]: _literal(word.value) for word in call.keywords})
        for call in calls
    ]


def _unescaped(body: str) -> str:
    """By JSON's rules and Python's. Any other backslash stays, as in a regular expression."""
    text = _ESCAPE.sub(lambda m: chr(int(m[1][1:], 16)) if m[1][1:] else _ESCAPED.get(m[1], m[0]), body)
    return text.encode("utf-16", "surrogatepass").decode("utf-16")


def _literal(node: ast.expr) -> Any:
    class JsonConstants(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.Constant:
            return ast.Constant(_CONSTANTS[node.id])

    return ast.literal_eval(JsonConstants().visit(node))


def _from_xml(whole: str, argument: str, text: str, schemas: Schemas) -> list[ToolCall]:
    """`whole` matches a name and its arguments, and `argument` one key and its value."""
    call = re.fullmatch(whole, text.strip(), re.DOTALL)
    if not call or re.sub(argument, "", call[2], flags=re.DOTALL).strip():
        raise ValueError("not a call")
    properties = (schemas[call[1]] or {}).get("properties") or {}
    pairs = re.findall(argument, call[2], re.DOTALL)
    return [ToolCall(call[1], {key: _typed(value, properties.get(key)) for key, value in pairs})]


def _typed(text: str, schema: Any) -> Any:
    """XML does not quote strings, so only the tool's schema tells 123 from "123"."""
    kinds: list[Any] = []
    if isinstance(schema, dict):
        for option in schema, *schema.get("anyOf", ()), *schema.get("oneOf", ()):
            kind = option.get("type")
            kinds += kind if isinstance(kind, list) else [kind]
            kinds += ["string" for value in option.get("enum", ()) if value == text]
    if "string" in kinds:
        return None if "null" in kinds and text in ("null", "None") else text
    with suppress(ValueError):
        return json.loads(text, strict=False)
    return {"True": True, "False": False, "None": None}.get(text, text)  # as Jinja prints them


def _from_gemma(text: str, _: Schemas) -> list[ToolCall]:
    """call:NAME{KEY:VALUE}, which is JSON but for bare keys, and a token in place of quotation marks."""
    call = re.fullmatch(r"call:([^{]+)(.*)", text.strip(), re.DOTALL)
    if not call:
        raise ValueError("not a call")
    arguments = _GEMMA_PART.sub(lambda part: json.dumps(part.lastgroup and part[part.lastgroup]), call[2])
    return [ToolCall(call[1], json.loads(arguments, strict=False))]


def _from_harmony(text: str, _: Schemas) -> list[ToolCall]:
    """The name, the rest of the message's header, and the arguments as JSON."""
    header, arguments = text.split("<|message|>", 1)
    return [ToolCall(re.split(r"[\s<]", header)[0], json.loads(arguments, strict=False))]


_TAGGED = partial(Style, "<tool_call>", "</tool_call>")
JSON_STYLE = _TAGGED(_from_json)  # Qwen and Bonsai
PYTHON_STYLE = Style("<|tool_call_start|>", "<|tool_call_end|>", _from_python)  # LFM2
BARE_STYLE = Style("", "", _from_json)  # Llama 3
FUNCTION_STYLE = _TAGGED(  # Qwen3-Coder and Qwen3.5
    partial(_from_xml, r"<function=([^>]+)>(.*)</function>", r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>")
)
KEY_STYLE = _TAGGED(  # GLM
    partial(_from_xml, r"([^\s<]+)(.*)", r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>")
)
GEMMA_STYLE = Style("<|tool_call>", "<tool_call|>", _from_gemma)  # Gemma 4
HARMONY_STYLE = Style("to=functions.", "<|call|>", _from_harmony)  # gpt-oss
_PROBED = JSON_STYLE, FUNCTION_STYLE, KEY_STYLE, GEMMA_STYLE, HARMONY_STYLE


def calls_in(text: str, style: Style, schemas: Schemas) -> list[ToolCall]:
    """Empty unless all of `text` is well-formed calls of offered tools."""
    try:
        calls = [ToolCall(name, plain_data(given, "a call")) for name, given in style.parse(text, schemas)]
        json.dumps(calls, allow_nan=False)
        is_sound = all(name in schemas and type(arguments) is dict for name, arguments in calls)
    except (ValueError, SyntaxError, LookupError, TypeError, AttributeError, RecursionError, MemoryError):
        return []
    except BankmlError:  # nested too deeply, or not JSON's data
        return []
    return calls if is_sound else []


def style_of(template: str) -> Style | None:
    """Several styles share a tag, so the template is made to write a call, and the style must read it."""
    if not any(style.closing in template or style.opening in template for style in _PROBED):
        if "List of tools:" in template or PYTHON_STYLE.opening in template:
            return PYTHON_STYLE
        return BARE_STYLE if '"parameters": dictionary' in template else None
    call = ToolCall("probe", {"city": "Tromsdalen"})
    schema = {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}}
    prompt = _with_call(template, call, schema)

    def blocks(style: Style) -> list[str]:
        return [block.partition(style.closing)[0] for block in prompt.split(style.opening)[1:]]

    if call.arguments["city"] not in prompt:  # it writes no calls, but may show the model an example
        is_shown = any(re.match(r'\s*\{"name":.*"arguments":', block) for block in blocks(JSON_STYLE))
        return JSON_STYLE if is_shown else None
    for style in _PROBED:
        if any(calls_in(block, style, {call.name: schema}) == [call] for block in blocks(style)):
            return style
    return None


def _with_call(template: str, call: ToolCall, schema: dict[str, Any]) -> str:
    """A conversation that holds `call`, or nothing if the template cannot write one."""
    tool = {"name": call.name, "description": "A tool", "parameters": schema}
    made = {"id": "call12345", "type": "function", "function": call._asdict()}
    variables = {
        "messages": [
            {"role": "user", "content": "Hello"},
            {"role": "assistant", "content": "", "tool_calls": [made]},
        ],
        "tools": [{"type": "function", "function": tool}],
        "add_generation_prompt": False,
    }
    try:
        return render_template(compile_template(template), variables | {"bos_token": "", "eos_token": ""})
    except BankmlError:
        return ""


def as_python(calls: list[dict[str, Any]]) -> str:
    """Earlier calls as LFM2 wrote them, for its templates that leave `tool_calls` out."""
    written = []
    for function in (call.get("function", call) for call in calls):
        if not isinstance(arguments := function["arguments"], dict):
            raise BankmlError(f"the arguments of the call to {function['name']!r} must be an object")
        keywords = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in arguments.items())
        written.append(f"{function['name']}({', '.join(keywords)})")
    return f"{PYTHON_STYLE.opening}[{', '.join(written)}]{PYTHON_STYLE.closing}"
