"""The text of a function, from its cell or file, as a `def` that can stand in another module."""

import __future__

import ast
import linecache
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from importlib.util import decode_source
from pathlib import Path
from types import CodeType, FunctionType

from bankml.conformance.bytecode import code_digest
from bankml.conformance.refusals import RefusedError

POSTPONED_ANNOTATIONS = __future__.annotations.compiler_flag
_Function = ast.FunctionDef | ast.Lambda


def text_of(function: FunctionType, name: str) -> str:
    """Under this name, and without decorators. Only text that compiles to the function's code is taken."""
    code = function.__code__
    if not (sources := _sources(function)):
        raise RefusedError(
            "a function whose text Python has not kept, as under exec, %%time or at a plain prompt. "
            "Define it in a file or an ordinary cell"
        )
    for source in sources:
        namesakes = [node for node in _functions(source) if getattr(node, "name", "<lambda>") == code.co_name]
        for node in sorted(namesakes, key=lambda node: abs(node.lineno - code.co_firstlineno)):
            assigned = {n for each in ast.walk(node) if isinstance(each, ast.Nonlocal) for n in each.names}
            if assigned & {*code.co_freevars}:
                raise RefusedError("a function that assigns to a variable of its factory")
            text = _as_def(source, node, name)
            if code_digest(code) in map(code_digest, _compiled(text, code.co_flags & POSTPONED_ANNOTATIONS)):
                return text
    raise RefusedError(f"a function whose text in {code.co_filename} is not what is running. Run it again")


def header_of(text: str) -> ast.FunctionDef:
    node = ast.parse(text).body[0]
    assert isinstance(node, ast.FunctionDef)
    return node


def replaced(text: str, replacements: Mapping[ast.expr, str]) -> str:
    """The nodes are from `header_of(text)`."""
    content = text.encode()  # columns count bytes
    lines = content.splitlines(keepends=True)

    def offset(line: int | None, column: int | None) -> int:
        return sum(map(len, lines[: (line or 1) - 1])) + (column or 0)

    for node in sorted(replacements, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        start, end = offset(node.lineno, node.col_offset), offset(node.end_lineno, node.end_col_offset)
        content = content[:start] + replacements[node].encode() + content[end:]
    return content.decode()


def indented(text: str) -> str:
    lines, kept = text.split("\n"), _inside_strings(ast.parse(text))
    return "\n".join(line if at in kept or not line else f"    {line}" for at, line in enumerate(lines, 1))


def _sources(function: FunctionType) -> list[str]:
    """Python's copy may be older than a reloaded module, and the file newer than one that was not."""
    filename = function.__code__.co_filename
    sources = ["".join(linecache.getlines(filename, function.__globals__))]
    with suppress(OSError, SyntaxError, ValueError):
        if Path(filename).is_file():
            sources.append(decode_source(Path(filename).read_bytes()))
    return [source for source in sources if source]


@lru_cache(maxsize=32)
def _functions(source: str) -> list[_Function]:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python gave them when it first read the text
            return [node for node in ast.walk(ast.parse(source)) if isinstance(node, _Function)]
    except (SyntaxError, ValueError):  # the file has been edited
        return []


def _as_def(source: str, node: _Function, name: str) -> str:
    if isinstance(node, ast.Lambda):
        body = ast.get_source_segment(source, node.body) or ""
        body = f"({body})" if "\n" in body or isinstance(node.body, ast.NamedExpr) else body
        return f"def {name}({ast.unparse(node.args)}):\n    return {body}"
    lines, kept = source.split("\n"), _inside_strings(node)
    margin = lines[node.lineno - 1][: node.col_offset]
    numbered = enumerate(lines[node.lineno - 1 : node.end_lineno], node.lineno)
    text = "\n".join(line if at in kept else line.removeprefix(margin) for at, line in numbered)
    return re.sub(r"def\s+\w+", f"def {name}", text, count=1)


def _inside_strings(tree: ast.AST) -> set[int]:
    """The lines whose margin is part of a value."""
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    return {
        line
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant | ast.JoinedStr) and node not in docstrings
        for line in range(node.lineno + 1, (node.end_lineno or 0) + 1)
    }


def _compiled(text: str, flags: int) -> Iterator[CodeType]:
    with warnings.catch_warnings(action="ignore"):
        module = compile(text, "<text>", "exec", flags, dont_inherit=True)
    return (each for each in module.co_consts if isinstance(each, CodeType))
