"""Which kernels there are, and which of them a name means on this CPU."""

from functools import cache

from bankml.errors import BankmlError
from bankml.gguf import can_dequantise, format_named
from bankml.matmul.generic import generic_kernel
from bankml_kernels import dense, q1_0, q2_0, q4_0, q8_0
from bankml_kernels.cpu import target_features
from bankml_kernels.kernel import GGML_ORDER, Kernel

SETS = ("fast", "exact", "reference")
_LADDERS = {module.LADDER[0].format: module.LADDER for module in (q1_0, q2_0, q4_0, q8_0)}


@cache
def all_rungs(format: str) -> tuple[Kernel, ...]:
    """For every CPU, from the plainest to the fastest."""
    name = format_named(format).name
    if name in _LADDERS:
        return _LADDERS[name]
    if name in dense.WEIGHT_BYTES:
        return dense.ladder(name)
    if not can_dequantise(name):
        raise BankmlError(f"no kernel multiplies {name} weights, and they cannot be dequantised")
    return (generic_kernel(name),)


def ladder(format: str) -> tuple[Kernel, ...]:
    """The kernels for a format that this CPU can run, from the plainest to the fastest."""
    return tuple(kernel for kernel in all_rungs(format) if kernel.features <= target_features())


def resolve_kernel(format: str, choice: str | Kernel) -> Kernel:
    """`choice` is a set, the name of a rung, or a kernel. Nothing else is ever put in its place."""
    name = format_named(format).name
    kernel = choice if isinstance(choice, Kernel) else _shipped(name, choice)
    if kernel.format.upper() != name:
        raise BankmlError(f"kernel {kernel.name!r} multiplies {kernel.format} weights, not {name}")
    if missing := kernel.features - target_features():
        raise BankmlError(
            f"{name} kernel {kernel.name!r} needs {', '.join(sorted(missing))}, which this CPU lacks"
        )
    return kernel


def _shipped(format: str, choice: str) -> Kernel:
    if not isinstance(choice, str):
        raise BankmlError(f"a kernel is a name or a bankml.Kernel, not {choice!r}")
    name, runnable = choice.lower(), ladder(format)
    if name in ("fast", "reference"):
        return runnable[-1 if name == "fast" else 0]
    if name == "exact":
        exact = [kernel for kernel in all_rungs(format) if kernel.order == GGML_ORDER]
        if not exact:
            raise BankmlError(f"{format} has no exact kernel; use 'fast' or 'reference' for it")
        # Where none can run, the least demanding goes on, to be refused for what it needs.
        return next((kernel for kernel in reversed(exact) if kernel in runnable), exact[0])
    for kernel in all_rungs(format):
        if kernel.name == name:
            return kernel
    names = dict.fromkeys([*SETS, *(kernel.name for kernel in runnable)])
    raise BankmlError(f"{format} has no kernel named {choice!r}; choose from {', '.join(names)}")
