"""Digests of this package's source, which name the code that is compiled from it."""

import ast
import hashlib
import uuid
from collections.abc import Iterator
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

PACKAGE = __name__.partition(".")[0]
_ROOT = Path(__file__).parents[1]
_FILES = {
    ".".join((PACKAGE, *path.relative_to(_ROOT).with_suffix("").parts)).removesuffix(".__init__"): path
    for path in sorted(_ROOT.rglob("*.py"))
    if path.is_file()
}


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


_STAMPS_AT_START = {module: _stamp(path) for module, path in _FILES.items()}
_TEXTS = {module: path.read_bytes() for module, path in _FILES.items()}


def source_sha256() -> str:
    """Of every source file in this package, with its path there."""
    texts = {path.relative_to(_ROOT).as_posix(): _TEXTS[module] for module, path in _FILES.items()}
    return hashlib.sha256(b"".join(name.encode() + b"\0" + text for name, text in texts.items())).hexdigest()


def unchanged() -> bool:
    """Once a file has been edited under a running process, there is no knowing which text it imported."""
    return all(_stamp(path) == _STAMPS_AT_START[module] for module, path in _FILES.items())


def module_digest(module: str) -> str:
    """Of a module's source, and that of every module of this package that it imports, however indirectly.

    A module that was written after this process started gets a digest that nothing else has.
    """
    if module not in _FILES or _stamp(_FILES[module]) != _STAMPS_AT_START[module]:
        return uuid.uuid4().hex
    return _digest_at_start(module)


@cache
def _digest_at_start(module: str) -> str:
    found, waiting = set[str](), {module}
    while waiting:
        found |= waiting
        waiting = {name for importer in waiting for name in _imports_of(importer)} - found
    texts = (name.encode() + hashlib.sha256(_TEXTS[name]).digest() for name in sorted(found))
    return hashlib.sha256(b"".join(texts)).hexdigest()


@cache
def _imports_of(module: str) -> set[str]:
    """The modules that importing it runs: its package, and those that it names."""
    parent = module.rpartition(".")[0]
    package = module if _FILES[module].stem == "__init__" else parent
    try:
        return {parent, *_imported(ast.parse(_TEXTS[module]), package)} & _FILES.keys()
    except SyntaxError:  # it cannot be imported until it is mended, and then it is not `unchanged`
        return set()


def _imported(node: ast.AST, package: str) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        origin = resolve_name("." * node.level + (node.module or ""), package)
        yield from (origin, *(f"{origin}.{alias.name}" for alias in node.names))
    elif not isinstance(node, ast.expr):
        for child in ast.iter_child_nodes(node):
            yield from _imported(child, package)
