"""Which kernel runs where: a set for the whole model, then overrides, of which the last that applies wins."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from types import FunctionType
from typing import Any

import numba
from numba.extending import is_jitted

from bankml.errors import BankmlError
from bankml.matmul.catalogue import resolve_kernel
from bankml.matmul.rungs import SETS, pick_rung
from bankml_kernels.kernel import Kernel
from bankml_kernels.ops import LADDERS, OpKernel

AnyKernel = Kernel | OpKernel
Choice = str | AnyKernel | Callable[..., None]
Request = Choice | Mapping[str, Choice]


@dataclass(frozen=True)
class Site:
    """A place that runs a kernel. `kind` is an op, or the format of a matmul's weights."""

    name: str
    kind: str

    @property
    def is_matmul(self) -> bool:
        return self.kind not in LADDERS


@dataclass(frozen=True)
class Override:
    """`target` is a format, an op, or a shell pattern over the names of sites."""

    target: str
    choice: Choice


def overrides_of(request: Request | None, named: Mapping[str, Choice]) -> list[Override]:
    if isinstance(request, Kernel | OpKernel):
        request = {request.format if isinstance(request, Kernel) else request.op: request}
    elif isinstance(request, str) and request.lower() in SETS:
        request = {"*": request}
    elif request is not None and not isinstance(request, Mapping):
        raise BankmlError(
            f"kernels must be one of {', '.join(SETS)}, a kernel, or a dict from formats, ops or "
            f"tensor patterns to kernels; not {request!r}"
        )
    return [
        Override(str(target), _jitted(choice))
        for target, choice in [*(request or {}).items(), *named.items()]
    ]


def apply_overrides(
    sites: Sequence[Site], current: Mapping[Site, Choice], overrides: Sequence[Override]
) -> dict[Site, AnyKernel]:
    """Only the winners are resolved, so that "exact" can be asked for with exceptions where it lacks."""
    chosen = {site: current.get(site, "fast") for site in sites} | overridden(sites, overrides)
    return {site: resolve_at(site, choice) for site, choice in chosen.items()}


def overridden(sites: Sequence[Site], overrides: Sequence[Override]) -> dict[Site, Choice]:
    return {site: override.choice for override in overrides for site in _targets(sites, override)}


def _jitted(choice: Any) -> Choice:
    if isinstance(choice, FunctionType):
        return numba.njit(nogil=True)(choice)
    if not isinstance(choice, str | Kernel | OpKernel) and not is_jitted(choice):
        raise BankmlError(f"a kernel is a name, a function or a kernel record, not {choice!r}")
    return choice


def _targets(sites: Sequence[Site], override: Override) -> list[Site]:
    target, choice = override.target.lower(), override.choice
    matched = [site for site in sites if site.kind.lower() == target] or [
        site for site in sites if fnmatchcase(site.name, target) or fnmatchcase(site.name, f"{target}.weight")
    ]
    if not matched:
        kinds = ", ".join(dict.fromkeys(site.kind.lower() for site in sites))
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
        if site.is_matmul:
            return resolve_kernel(
                site.kind, Kernel(choice.__name__, site.kind, choice) if is_jitted(choice) else choice
            )
        kernel = OpKernel(choice.__name__, site.kind, choice) if is_jitted(choice) else choice
        if not isinstance(kernel, str) and getattr(kernel, "op", None) != site.kind:
            raise BankmlError(f"{kernel!r} is not a {site.kind} kernel")
        return pick_rung(site.kind, LADDERS[site.kind], kernel)
    except (BankmlError, ValueError) as error:
        raise BankmlError(f"{site.name}: {error}") from None
