"""A workbench for low-bit LLM inference on CPUs."""

from importlib import import_module
from typing import Any

from bankml.errors import BankmlError
from bankml.version import __version__

# Imported on first use, so that `import bankml` loads neither Numba, pandas nor matplotlib.
_HOMES = {
    "Engine": "bankml.engine",
    "load": "bankml.engine",
    "Plan": "bankml.model.plan",
    "OpKernel": "bankml_kernels.ops",
    "Kernel": "bankml_kernels.kernel",
    "check": "bankml.bench.conformance",
    "kernel": "bankml.lab.draft",
    "race": "bankml.lab.racing",
    "ladder": "bankml.matmul.catalogue",
    "Linear": "bankml.matmul.linear",
    "quality": "bankml.report.quality",
    "Quality": "bankml.report.quality",
    "Run": "bankml.report.run",
    "benchmark": "bankml.report.run",
    "diverge": "bankml.gate.divergence",
    "GateResult": "bankml.gate.result",
    "run_gate": "bankml.gate.runner",
    "History": "bankml.history.archive",
    "compare": "bankml.history.comparison",
    "serve": "bankml.server",
    "pull": "bankml.hub.importing",
    "verify_receipt": "bankml.engine.receipt",
    "Tokenizer": "bankml.text.tokenizer",
}

__all__ = ["BankmlError", "__version__", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bankml' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
