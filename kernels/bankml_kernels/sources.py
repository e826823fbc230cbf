"""Digests of this package's source, which name the code that is compiled from it."""

import ast
import hashlib
import uuid
from collections.abc import Iterator
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

PACKAGE = __name__.partition(".")[0]
_ROOT = Path(__file__).parent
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


def texts_at_start() -> dict[str, bytes]:
    """By each file's path within the package."""
    return {path.relative_to(_ROOT).as_posix(): _TEXTS[module] for module, path in _FILES.items()}


def module_digest(module: str) -> str:
    """Of a module's source, and that of every module of this package that it imports, however indirectly.

    If one of those files has changed while this process ran, there is no knowing which text was imported.
    The digest is then one that nothing else has.
    """
    try:
        modules, digest = _with_imports(module)
    except (KeyError, SyntaxError):  # at the start, its file was not there or was half written
        return uuid.uuid4().hex
    unchanged = all(_stamp(_FILES[name]) == _STAMPS_AT_START[name] for name in modules)
    return digest if unchanged else uuid.uuid4().hex


@cache
def _with_imports(module: str) -> tuple[frozenset[str], str]:
    found, waiting = set[str](), {module}
    while waiting:
        found |= waiting
        waiting = {name for importer in waiting for name in _read(importer)[1]} - found
    listing = [(name, _read(name)[0]) for name in sorted(found)]
    return frozenset(found), hashlib.sha256(repr(listing).encode()).hexdigest()


@cache
def _read(module: str) -> tuple[str, frozenset[str]]:
    """The file's digest, and the modules that importing it runs: its package, and those that it names."""
    source, parent = _TEXTS[module], module.rpartition(".")[0]
    package = module if _FILES[module].stem == "__init__" else parent
    named = {parent, *_imported(ast.parse(source), package)}
    return hashlib.sha256(source).hexdigest(), frozenset(named & _FILES.keys())


def _imported(node: ast.AST, package: str) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        origin = resolve_name("." * node.level + (node.module or ""), package)
        yield from (origin, *(f"{origin}.{alias.name}" for alias in node.names))
    elif not isinstance(node, ast.expr):
        for child in ast.iter_child_nodes(node):
            yield from _imported(child, package)
