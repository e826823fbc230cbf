"""Which kernels there are, and which of them a name means on this CPU."""

from typing import Any

from bankml import hooks
from bankml.errors import BankmlError, errors_as
from bankml.gguf.formats import AFTER_REDEFINING, format_named, record_of
from bankml.matmul.generic import generic_kernel
from bankml.matmul.offload import GPU_NAME
from bankml.matmul.rungs import SETS, pick_rung, runs_here
from bankml.matmul.tuned import tuning_path, winners
from bankml_kernels.formats.record import Coded, Plain
from bankml_kernels.matmul import w4a32
from bankml_kernels.matmul.kernel import Kernel
from bankml_kernels.matmul.ladders import rungs_of, variants_of
from bankml_kernels.ops import LADDERS


def all_rungs(format: str) -> tuple[Kernel, ...]:
    """For every CPU, from the plainest to the fastest."""
    if (record := record_of(format)) is None:
        raise BankmlError(
            f"no kernel multiplies {format_named(format).name} weights, and they cannot be dequantised"
        )
    return rungs_of(record) if isinstance(record, Coded | Plain) else (generic_kernel(record.name),)


def ladder(format: str, gpu: bool = False) -> tuple[Any, ...]:
    """The kernels for a format or an op that this CPU can run, from the plainest to the fastest.

    With `gpu`, those that use this machine's GPU follow, and then those on a software renderer.
    """
    if isinstance(format, str) and format.lower() in LADDERS:
        return tuple(filter(runs_here, LADDERS[format.lower()]))
    on_gpus = hooks.gpu_rungs(format_named(format).name) if gpu else ()
    return *filter(runs_here, all_rungs(format)), *on_gpus


def resolve_kernel(format: str, choice: str | Kernel) -> Kernel:
    """`choice` is a set, the name of a rung or variant, or a kernel. Tuning decides what "fast" is."""
    name = format_named(format).name
    if not isinstance(choice, str | Kernel):
        raise BankmlError(f"a matmul kernel is a name or a bankml.Kernel, not {choice!r}")
    if isinstance(choice, Kernel) and (theirs := format_named(choice.format).name) != name:
        if str(theirs) == str(name):
            raise BankmlError(
                f"kernel {choice.name!r} was made for another definition of {name} than these weights have. "
                f"{AFTER_REDEFINING}"
            )
        raise BankmlError(f"kernel {choice.name!r} multiplies {choice.format} weights, not {name}")
    if isinstance(choice, Kernel):
        return pick_rung(name, (), choice)
    if choice.lower() == "fast" and (winner := winners().get(name)):
        with errors_as(f"the tuning in {tuning_path()} is out of date; tune again", BankmlError):
            return _by_name(name, winner.kernel)
    return _by_name(name, choice)


def variants(format: str) -> tuple[Kernel, ...]:
    """The fast rungs again, on other schedules."""
    return variants_of(record) if isinstance(record := record_of(format), Coded) else ()


def opt_in_rungs(format: str) -> tuple[Kernel, ...]:
    """They quantise activations more coarsely than ggml does, so no set and no tuning ever picks them."""
    return tuple(kernel for kernel in w4a32.LADDER if kernel.format == format and runs_here(kernel))


def _by_name(format: str, choice: str) -> Kernel:
    if GPU_NAME.fullmatch(choice.lower()):
        return hooks.gpu_rung_named(format, choice.lower())
    if choice.lower().startswith(w4a32.NAME) and opt_in_rungs(format):
        return pick_rung(format, w4a32.LADDER, "fast" if choice.lower() == w4a32.NAME else choice)
    others = () if choice.lower() in SETS else variants(format)  # which take a while to make
    variant = next((kernel for kernel in others if kernel.name == choice.lower()), choice)
    return pick_rung(format, all_rungs(format), variant)
