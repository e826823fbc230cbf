"""Decides which kernel each contender runs for each format, and checks it before anything is timed."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain, count
from typing import Any

from bankml.bench.records import GGML, KernelCheck, Matmul
from bankml.conformance import draft
from bankml.conformance.draft import AnyKernel, Version, as_draft
from bankml.conformance.kernel_files import KernelFile, names_a_file
from bankml.conformance.result import Conformance, Shape, kind_of
from bankml.engine import Engine
from bankml.errors import BankmlError, KernelFaultError
from bankml.gguf import ModelFile
from bankml.matmul.catalogue import ladder, resolve_kernel
from bankml.matmul.generic import GENERIC
from bankml.matmul.offload import SharedKernel
from bankml.matmul.rungs import SETS, has_exact, pick_rung
from bankml.model.binding import BoundModel, users_kernels
from bankml.model.choice import Override, overridden
from bankml.model.decoder import Decoder, read_decoder
from bankml_kernels.matmul.kernel import Kernel
from bankml_kernels.ops import LADDERS, OpKernel

KernelChoice = str | Kernel | OpKernel | Engine
CUSTOM = "custom"  # labels an engine whose kernels are no named set


@dataclass(frozen=True)
class KernelSet:
    label: str
    kernels: dict[str, Kernel]  # by format
    ops: dict[str, OpKernel] = field(default_factory=dict)
    # Of an engine, which is measured as it is: its model, and a kernel for each tensor.
    bound: BoundModel | None = None
    tensors: dict[str, Kernel] = field(default_factory=dict)
    own_op: OpKernel | None = None  # if that is all that sets it apart from "fast"

    def kernel_for(self, matmul: Matmul) -> Kernel:
        return self.tensors.get(matmul.name, self.kernels[matmul.format])


def resolve_sets(
    choices: KernelChoice | Sequence[KernelChoice] | None,
    formats: Sequence[str],
    engine: Engine | None = None,
    exact_ops: bool = True,
) -> list[KernelSet]:
    """`formats` starts with the model's main one. Formats and ops that a choice does not cover run "fast"."""
    chosen: dict[str, KernelSet] = {}
    if choices is None and not engine and not exact_ops:
        choices = "fast"
    for choice in ([engine] if engine else []) + _listed(choices, formats, bool(engine)):
        side = _of_engine(choice, formats) if isinstance(choice, Engine) else _of_choice(choice, formats)
        name = "exact matmuls" if side.label == "exact" and not exact_ops else side.label
        label = unused_label(name, (*chosen, GGML))
        chosen[label] = replace(side, label=label)
    return list(chosen.values())


def has_exact_ops(file: ModelFile) -> bool:
    """Otherwise no set gives llama.cpp's logits. A file that cannot run has only its matmuls raced."""
    try:
        kinds = {site.kind for site in read_decoder(file).sites if not site.is_matmul}
    except BankmlError:
        return True
    return all(has_exact(LADDERS[kind]) for kind in kinds)


def unused_label(name: str, taken: Collection[str]) -> str:
    labels = chain([name], (f"{name} ({number})" for number in count(2)))
    return next(label for label in labels if label not in taken)


def ladder_sets(formats: Sequence[str]) -> list[KernelSet]:
    """Every rung for the first of `formats` that has a ladder."""
    for format in formats:
        if resolve_kernel(format, "fast").name != GENERIC:
            return [KernelSet(rung.name, {format: rung}) for rung in ladder(format)]
    return []


def distinct_kernels(kernel_sets: Sequence[KernelSet]) -> list[AnyKernel]:
    """Every matmul kernel, and the ops' that a user wrote. The gate holds bankml's own ops to ggml."""
    matmuls = (kernel for side in kernel_sets for kernel in (side.tensors or side.kernels).values())
    users = (kernel for side in kernel_sets if side.bound for kernel in users_kernels(side.bound.kernels))
    ops = (kernel for side in kernel_sets for kernel in side.ops.values() if isinstance(kernel, Version))
    return list(dict.fromkeys([*matmuls, *users, *ops]))


def files_in(choices: Any) -> list[KernelFile]:
    """Read, and not yet run."""
    listed = choices if isinstance(choices, list | tuple) else [choices]
    return [KernelFile.named(choice) for choice in listed if names_a_file(choice)]


def meet_the_model(side: KernelSet, decoder: Decoder) -> None:
    """Tries a contender's own op on the model's shapes, so that its check has them before it is timed."""
    if side.own_op:
        sites = list(overridden(decoder.sites, [Override(side.own_op.op, side.own_op)]))
        if isinstance(side.own_op, Version):
            with suppress(KernelFaultError):  # its trials hold the fault
                side.own_op.trials.meet([site.checked_shape for site in sites])


def uses_gpu(side: KernelSet) -> bool:
    return any(isinstance(kernel, SharedKernel) for kernel in distinct_kernels([side]))


def check(kernel: AnyKernel, matmuls: Iterable[Matmul] = ()) -> KernelCheck:
    """On the shapes of a model's `matmuls` too. Ops have met the model's already."""
    shapes = frozenset((matmul.rows, matmul.cols) for matmul in matmuls if matmul.format == kind_of(kernel))
    try:
        result = (draft.check if isinstance(kernel, Version) else _check_shipped)(kernel, shapes)
    except BankmlError as refusal:
        if not isinstance(kernel, SharedKernel):
            raise
        return KernelCheck(kernel.format, kernel.name, False, (str(refusal),), 0)  # the CPU's can go on
    code = kernel.sha256 if isinstance(kernel, Version) else None
    return KernelCheck(
        kind_of(kernel), kernel.name, result.passed, result.failures, result.cases, sha256=code
    )


@lru_cache(maxsize=64)  # a widget measures the same kernels again and again
def _check_shipped(kernel: Kernel, shapes: frozenset[Shape]) -> Conformance:
    return draft.check(kernel, shapes)


def passing(kernel_sets: Sequence[KernelSet], checks: Mapping[Any, KernelCheck]) -> list[KernelSet]:
    return [side for side in kernel_sets if all(checks[kernel].passed for kernel in distinct_kernels([side]))]


def _listed(choices: object, formats: Sequence[str], after_engine: bool) -> list[Any]:
    if choices is None:
        return [] if after_engine else ["fast", "exact"] if has_exact(ladder(formats[0])) else ["fast"]
    listed = [choices] if isinstance(choices, KernelChoice) else choices
    if not (isinstance(listed, Sequence) and listed and all(isinstance(c, KernelChoice) for c in listed)):
        raise BankmlError(
            f"kernels must be a name, a Kernel, an OpKernel, an Engine or a list of these, not {choices!r}"
        )
    return [KernelFile.named(choice).load() if names_a_file(choice) else choice for choice in listed]


def _of_choice(choice: str | AnyKernel, formats: Sequence[str]) -> KernelSet:
    name = choice.lower() if isinstance(choice, str) else choice.name
    ops = {op: pick_rung(op, rungs, "fast") for op, rungs in LADDERS.items()}
    if isinstance(choice, OpKernel):
        own = pick_rung(choice.op, (), as_draft(choice))
        return KernelSet(name, _resolved("fast", formats), ops | {choice.op: own}, own_op=own)
    for op in ops if isinstance(choice, str) and name in SETS else ():
        with suppress(BankmlError):
            ops[op] = pick_rung(op, LADDERS[op], name)
    return KernelSet(name, _resolved(choice, formats), ops)


def _of_engine(engine: Engine, formats: Sequence[str]) -> KernelSet:
    model = engine.model
    tensors = {tensor.name: model.layers[site].kernel for site, tensor in model.decoder.matrices.items()}
    label = next((name for name in SETS if _runs_set(model, name, formats)), CUSTOM)
    return KernelSet(label, {kernel.format: kernel for kernel in tensors.values()}, {}, model, tensors)


def _runs_set(model: BoundModel, name: str, formats: Sequence[str]) -> bool:
    try:
        side = _of_choice(name, formats)
    except BankmlError:
        return False
    return all((side.kernels | side.ops).get(site.kind) == kernel for site, kernel in model.kernels.items())


def _resolved(choice: str | Kernel, formats: Sequence[str]) -> dict[str, Kernel]:
    if not isinstance(choice, str):
        kernel = as_draft(choice)
        if (own := kernel.format.upper()) not in formats:
            raise BankmlError(
                f"kernel {kernel.name!r} multiplies {own} weights, not this model's {', '.join(formats)}"
            )
        return {format: resolve_kernel(format, kernel if format == own else "fast") for format in formats}
    kernels, refusals = {}, []
    for format in formats:
        try:
            kernels[format] = resolve_kernel(format, choice)
        except BankmlError as refusal:
            refusals.append(refusal)
            kernels[format] = resolve_kernel(format, "fast")
    if len(refusals) == len(formats):
        raise refusals[0]
    return kernels
