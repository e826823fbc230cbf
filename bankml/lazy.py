"""A package's public names and its modules, each imported when it is first used."""

from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any


def exports(
    package: str, homes: Mapping[str, str]
) -> tuple[list[str], Callable[[str], Any], Callable[[], list[str]]]:
    """Its `__all__`, `__getattr__` and `__dir__`, from the module that holds each name."""
    module_named = modules(package)

    def find(name: str) -> Any:
        return getattr(import_module(homes[name]), name) if name in homes else module_named(name)

    return [*homes], find, lambda: [*homes]


def modules(package: str) -> Callable[[str], Any]:
    """A `__getattr__` that gives the package's own modules."""

    def find(name: str) -> Any:
        if not name.isidentifier() or name.startswith("_") or not find_spec(f"{package}.{name}"):
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return import_module(f"{package}.{name}")

    return find
