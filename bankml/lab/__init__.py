"""Tools for a notebook: your own kernels, their races and assembly, and the panels."""

from importlib import import_module
from typing import Any

# Imported on first use, so that writing a kernel loads no widgets and `bankml lab` no compiler.
_HOMES = {
    "assembly": "bankml.lab.listing",
    "sweep": "bankml.lab.variants",
    "Workbench": "bankml.lab.workbench",
    "Chat": "bankml.lab.chat",
}

__all__ = [*_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bankml.lab' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
