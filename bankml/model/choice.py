"""Which kernel runs where: a set for the whole model, then overrides, of which the last that applies wins."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from types import FunctionType
from typing import Any

from numba.extending import is_jitted

from bankml.conformance.decorators import bare
from bankml.conformance.draft import AnyKernel, as_draft
from bankml.conformance.kernel_files import KernelFile, names_a_file
from bankml.conformance.result import kind_of
from bankml.errors import BankmlError, KernelFaultError
from bankml.matmul import catalogue
from bankml.matmul.rungs import SETS, pick_rung
from bankml_kernels.matmul.kernel import Kernel
from bankml_kernels.ops import LADDERS, OpKernel

Choice = str | AnyKernel | Callable[..., None]
Request = Choice | Mapping[str, Choice] | Sequence[Any]  # a sequence is of requests, in order


@dataclass(frozen=True)
class Site:
    """A place that runs a kernel. `kind` is an op, or the format of a matmul's weights."""

    name: str
    kind: str
    shape: tuple[int, ...] = field(default=(), compare=False)  # as a plan has it
    checked_shape: tuple[int, ...] = field(default=(), compare=False)  # as the conformance check takes it

    @property
    def is_matmul(self) -> bool:
        return self.kind not in LADDERS


@dataclass(frozen=True)
class Override:
    """`target` is a format, an op, or a shell pattern over the names of sites."""

    target: str
    choice: Choice


def overrides_of(request: Request | None, named: Mapping[str, Choice]) -> list[Override]:
    """Runs any file that is named, so `request` must be the user's own, and never one that was stored."""
    overrides = []
    for target, choice in requested([request, named]):
        kernel = choice.load() if isinstance(choice, KernelFile) else choice
        overrides.append(Override(kind_of(kernel) if target is None else target, kernel))
    return overrides


def requested(request: Request | None) -> list[tuple[str | None, Choice | KernelFile]]:
    """Checks all that can be checked before a model is opened. A kernel by itself has no target."""
    if request is None:
        return []
    if isinstance(request, list | tuple):
        return [pair for each in request for pair in requested(each)]
    if isinstance(request, Override):
        return [(request.target, request.choice)]
    if isinstance(request, Mapping):
        return [(str(target), _checked(choice)) for target, choice in request.items()]
    if isinstance(request, Kernel | OpKernel) or names_a_file(request):
        return [(None, _checked(request))]
    if isinstance(request, str) and request.lower() in SETS:
        return [("*", request)]
    raise BankmlError(
        f"kernels must be one of {', '.join(SETS)}, a kernel, FILE.py:NAME, a dict from formats, ops or "
        f"tensor patterns to kernels, or a list of these; not {request!r}"
    )


def apply_overrides(
    sites: Sequence[Site], current: Mapping[Site, Choice], overrides: Sequence[Override]
) -> dict[Site, AnyKernel]:
    """Only the winners are resolved, so that "exact" can be asked for with exceptions where it lacks."""
    chosen = {site: current.get(site, "fast") for site in sites} | overridden(sites, overrides)
    resolved: dict[tuple[str, int], AnyKernel] = {}  # once each, as a user's kernel is digested every time
    for site, choice in chosen.items():
        if (key := (site.kind, id(choice))) not in resolved:
            resolved[key] = resolve_at(site, choice)
    return {site: resolved[site.kind, id(choice)] for site, choice in chosen.items()}


def overridden(sites: Sequence[Site], overrides: Sequence[Override]) -> dict[Site, Choice]:
    return {site: override.choice for override in overrides for site in _targets(sites, override)}


def _checked(choice: Any) -> Choice | KernelFile:
    if names_a_file(choice):
        return KernelFile.named(choice)
    if not isinstance(choice, str | Kernel | OpKernel | FunctionType) and not is_jitted(choice):
        raise BankmlError(f"a kernel is a name, a function or a kernel record, not {choice!r}")
    return choice


def _targets(sites: Sequence[Site], override: Override) -> list[Site]:
    target, choice = override.target.lower(), override.choice
    matched = [site for site in sites if site.kind.lower() == target] or [
        site for site in sites if fnmatchcase(site.name, target) or fnmatchcase(site.name, f"{target}.weight")
    ]
    if not matched:
        kinds = ", ".join(dict.fromkeys(site.kind.lower() for site in sites))
        if isinstance(choice, Kernel | OpKernel) and kind_of(choice).lower() == target:
            raise BankmlError(
                f"kernel {choice.name!r} is for {kind_of(choice)}, which matches nothing in this model; "
                f"it has {kinds}"
            )
        raise BankmlError(
            f"{override.target!r} matches nothing in this model; give one of {kinds}, "
            "or a pattern such as 'blk.*.ffn_down'"
        )
    if isinstance(choice, str) and choice.lower() in SETS:
        return matched
    # One kernel cannot serve both matmuls and ops, so "blk.0.*" means those that it is for.
    if isinstance(choice, OpKernel):
        return [site for site in matched if site.kind == choice.op] or matched
    return [site for site in matched if site.is_matmul] or matched


def resolve_at(site: Site, choice: Any) -> AnyKernel:
    try:
        return resolve_for(site.kind, choice)
    except KernelFaultError:
        raise
    except (BankmlError, ValueError) as error:
        raise BankmlError(f"{site.name}: {error}") from None


def resolve_for(kind: str, choice: Any) -> AnyKernel:
    """For a format or an op. Whatever is not bankml's own goes through the guards and the check."""
    if not isinstance(choice, str):
        choice = as_draft(choice) if isinstance(choice, AnyKernel) else bare(choice, kind)
    if kind not in LADDERS:
        return catalogue.resolve_kernel(kind, choice)
    if not isinstance(choice, str) and getattr(choice, "op", None) != kind:
        raise BankmlError(f"{choice!r} is not a {kind} kernel")
    return pick_rung(kind, LADDERS[kind], choice)
