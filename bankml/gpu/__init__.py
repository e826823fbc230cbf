"""Q1_0 and Q2_0 matmuls on a GPU, through wgpu. Most uses need only a kernel's name, such as "split_fast"."""

from importlib import import_module
from typing import Any

# Imported on first use: the worker process is in this package, and needs no compiler.
_HOMES = {"devices": "bankml.gpu.device", "kernel": "bankml.gpu.rungs"}

__all__ = [*_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bankml.gpu' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
