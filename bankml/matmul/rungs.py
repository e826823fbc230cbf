"""What a name means on a ladder of kernels, for matmuls and other ops alike."""

from collections.abc import Sequence
from typing import Any

from bankml.errors import BankmlError
from bankml_kernels.matmul.kernel import GGML_ORDER
from bankml_kernels.runtime.cpu import target_features

SETS = ("fast", "exact", "reference")


def runs_here(kernel: Any) -> bool:
    return bool(kernel.features <= target_features())


def has_exact(rungs: Sequence[Any]) -> bool:
    """On any CPU."""
    return any(kernel.order == GGML_ORDER for kernel in rungs)


def pick_rung(subject: str, rungs: Sequence[Any], choice: Any) -> Any:
    """`choice` is a set, the name of a rung, or a kernel. Nothing else is ever put in its place."""
    kernel = _named(subject, rungs, choice) if isinstance(choice, str) else choice
    if missing := ", ".join(sorted(kernel.features - target_features())):
        raise BankmlError(f"{subject} kernel {kernel.name!r} needs {missing}, which this CPU lacks")
    # A kernel from a notebook cell stands for the guarded build of its code as that is now.
    return kernel.current() if hasattr(kernel, "current") else kernel


def _named(subject: str, rungs: Sequence[Any], choice: str) -> Any:
    name, runnable = choice.lower(), [kernel for kernel in rungs if runs_here(kernel)]
    if name in ("fast", "reference"):
        return runnable[-1 if name == "fast" else 0]
    if name == "exact":
        exact = [kernel for kernel in rungs if kernel.order == GGML_ORDER]
        if not exact:
            raise BankmlError(f"{subject} has no exact kernel; use 'fast' or 'reference' for it")
        # Where none can run, the least demanding goes on, to be refused for what it needs.
        return next(filter(runs_here, reversed(exact)), exact[0])
    for kernel in rungs:
        if kernel.name == name:
            return kernel
    sets = [each for each in SETS if each != "exact" or has_exact(rungs)]
    names = dict.fromkeys([*sets, *(kernel.name for kernel in runnable)])
    raise BankmlError(f"{subject} has no kernel named {choice!r}; choose from {', '.join(names)}")
