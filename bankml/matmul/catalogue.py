"""Which kernels there are, and which of them a name means on this CPU."""

from functools import cache

from bankml import hooks
from bankml.errors import BankmlError
from bankml.gguf import can_dequantise, format_named
from bankml.matmul.generic import generic_kernel
from bankml.matmul.offload import GPU_NAME
from bankml.matmul.rungs import pick_rung, runs_here
from bankml.matmul.tuned import tuning_path, winners
from bankml_kernels.matmul import dense, k_quants, legacy_quants, q1_0, q2_0, q4_0, q8_0, w4a32
from bankml_kernels.matmul.kernel import Kernel
from bankml_kernels.matmul.variants import variants

_LADDERS = {module.LADDER[0].format: module.LADDER for module in (q1_0, q2_0, q4_0, q8_0)}
# These build a ladder when it is first asked for.
_FAMILIES = {
    **dict.fromkeys(dense.WEIGHT_BYTES, dense.ladder),
    **dict.fromkeys(k_quants.FORMATS, k_quants.ladder),
    **dict.fromkeys(legacy_quants.FORMATS, legacy_quants.ladder),
}


@cache
def all_rungs(format: str) -> tuple[Kernel, ...]:
    """For every CPU, from the plainest to the fastest."""
    name = format_named(format).name
    if name in _LADDERS:
        return _LADDERS[name]
    if name in _FAMILIES:
        return _FAMILIES[name](name)
    if not can_dequantise(name):
        raise BankmlError(f"no kernel multiplies {name} weights, and they cannot be dequantised")
    return (generic_kernel(name),)


def ladder(format: str, gpu: bool = False) -> tuple[Kernel, ...]:
    """The kernels for a format that this CPU can run, from the plainest to the fastest.

    With `gpu`, those that use this machine's GPU follow, and then those on a software renderer.
    """
    on_gpus = hooks.gpu_rungs(format_named(format).name) if gpu else ()
    return *filter(runs_here, all_rungs(format)), *on_gpus


def resolve_kernel(format: str, choice: str | Kernel) -> Kernel:
    """`choice` is a set, the name of a rung or variant, or a kernel. Tuning decides what "fast" is."""
    name = format_named(format).name
    if not isinstance(choice, str | Kernel):
        raise BankmlError(f"a matmul kernel is a name or a bankml.Kernel, not {choice!r}")
    if isinstance(choice, Kernel) and choice.format.upper() != name:
        raise BankmlError(f"kernel {choice.name!r} multiplies {choice.format} weights, not {name}")
    if isinstance(choice, Kernel):
        return pick_rung(name, (), choice)
    if choice.lower() == "fast" and (winner := winners().get(name)):
        try:
            return _by_name(name, winner.kernel)
        except BankmlError as error:
            raise BankmlError(f"the tuning in {tuning_path()} is out of date; tune again: {error}") from None
    return _by_name(name, choice)


def opt_in_rungs(format: str) -> tuple[Kernel, ...]:
    """They quantise activations more coarsely than ggml does, so no set and no tuning ever picks them."""
    return tuple(kernel for kernel in w4a32.LADDER if kernel.format == format and runs_here(kernel))


def _by_name(format: str, choice: str) -> Kernel:
    if GPU_NAME.fullmatch(choice.lower()):
        return hooks.gpu_rung_named(format, choice.lower())
    if choice.lower().startswith(w4a32.NAME) and opt_in_rungs(format):
        return pick_rung(format, w4a32.LADDER, "fast" if choice.lower() == w4a32.NAME else choice)
    variant = next((kernel for kernel in variants(format) if kernel.name == choice.lower()), choice)
    return pick_rung(format, all_rungs(format), variant)
