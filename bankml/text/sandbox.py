"""Jinja as chat templates expect it, with limits, because a template arrives inside a downloaded file."""

import json
import time
from collections.abc import Callable, Iterable, Mapping, Sized
from contextvars import ContextVar
from datetime import datetime
from functools import wraps
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from bankml.errors import BankmlError
from bankml.text.checks import MAX_TEXT_CHARACTERS, checked_text

MAX_TEMPLATE_CHARACTERS = 250_000
MAX_CPU_SECONDS = 5.0
_MAX_INTEGER_BITS = 4096

_deadlines: ContextVar[tuple[float, float]] = ContextVar("deadlines")  # by the wall clock, and in CPU time


def compile_template(source: str) -> jinja2.Template:
    source = checked_text(source.removeprefix("\ufeff"), "the chat template", MAX_TEMPLATE_CHARACTERS)
    sandbox = _Sandbox()
    try:
        return sandbox.from_string(_Metered().visit(sandbox.parse(source)).set_environment(sandbox))
    except jinja2.TemplateSyntaxError as error:
        raise BankmlError(f"the chat template is invalid at line {error.lineno}: {error.message}") from error
    except (RecursionError, SyntaxError, ValueError) as error:
        raise BankmlError(f"the chat template cannot be compiled: {error}") from error


def render_template(template: jinja2.Template, variables: Mapping[str, Any]) -> str:
    # CPU time, so that a busy machine does not fail an honest template.
    _deadlines.set((time.monotonic() + MAX_CPU_SECONDS, time.thread_time() + MAX_CPU_SECONDS))
    try:
        return template.render(variables)
    except BankmlError:
        raise
    except Exception as error:  # a template is a program, and can raise anything
        raise BankmlError(f"the chat template failed: {type(error).__name__}: {str(error)!r}") from error


def _check_size(size: int) -> None:
    if size > MAX_TEXT_CHARACTERS:
        raise BankmlError(f"the chat template built a value longer than the limit of {MAX_TEXT_CHARACTERS:,}")


def _check_bits(bits: int) -> None:
    if bits > _MAX_INTEGER_BITS:
        raise BankmlError(f"the chat template built a number of more than {_MAX_INTEGER_BITS} bits")


@jinja2.pass_context  # also stops Jinja from evaluating the expression while it compiles
def _meter(_: Context, value: Any) -> Any:
    wall, cpu = _deadlines.get()
    if time.monotonic() > wall and time.thread_time() > cpu:  # the second is a system call, and slow
        raise BankmlError(f"the chat template ran for more than {MAX_CPU_SECONDS:g} seconds")
    if isinstance(value, str | list | tuple):
        _check_size(len(value))
    return value


class _Metered(NodeTransformer):
    """Checks the limits on every turn of a loop and after every expression that can grow a value."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.body.insert(0, nodes.ExprStmt(_metered(nodes.Const(None, lineno=node.lineno))))
        return _metered(node) if isinstance(node, nodes.Concat | nodes.Add | nodes.Filter) else node


def _metered(node: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(node, "_meter", [], [], None, None, lineno=node.lineno)


def _check_growth(name: str, subject: Any, arguments: list[Any]) -> None:
    """Refuses, before it allocates, a string method or filter whose result could be far too long."""
    length = len(subject) if isinstance(subject, Sized) else 1
    width = max((argument for argument in arguments if isinstance(argument, int)), default=0)
    texts = [argument for argument in arguments if isinstance(argument, str)]
    if name in ("center", "ljust", "rjust", "zfill", "batch", "slice", "tojson"):
        _check_size(width)
    elif name in ("indent", "expandtabs") and isinstance(subject, str):
        _check_size(max([width, *map(len, texts)]) * (subject.count("\n") + subject.count("\t")))
    elif name == "replace" and isinstance(subject, str) and len(texts) == 2:
        _check_size(subject.count(texts[0]) * len(texts[1]))
    elif name == "join" and arguments and isinstance(arguments[0], Sized):
        _check_size(length * len(arguments[0]))


def _growth_checked(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    subject_index = 1 if hasattr(function, "jinja_pass_arg") else 0

    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        _check_growth(name, args[subject_index], [*args[subject_index + 1 :], *kwargs.values()])
        return function(*args, **kwargs)

    return checked


def _bounded_join(pieces: Iterable[str]) -> str:
    kept, size = [], 0
    for piece in pieces:
        size += len(piece)
        _check_size(size)
        kept.append(piece)
    return "".join(kept)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    return _bounded_join(encoder.iterencode(value))


def _raise_exception(message: Any) -> NoReturn:
    raise BankmlError(f"the chat template refused the conversation: {str(message)!r}")


class _Generation(Extension):
    """{% generation %} marks the assistant's text for training, and changes nothing that is rendered."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})
    concat = staticmethod(_bounded_join)

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[loopcontrols, _Generation]
        )
        self.filters.update(_meter=_meter, tojson=_to_json)
        for name in ("center", "indent", "batch", "slice", "replace", "join", "tojson"):
            self.filters[name] = _growth_checked(name, self.filters[name])
        del self.globals["lipsum"]
        self.globals["raise_exception"] = _raise_exception
        self.globals["strftime_now"] = lambda format: datetime.now().strftime(format)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(subject := getattr(function, "__self__", None), str):
            _check_growth(function.__name__, subject, [*args, *kwargs.values()])
        return _meter(context, super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            _check_bits(left.bit_length() * right if operator == "**" else (left * right).bit_length())
        for repeated, times in (left, right), (right, left):
            if isinstance(repeated, Sized) and isinstance(times, int):
                _check_size(len(repeated) * times)
        return super().call_binop(context, operator, left, right)
