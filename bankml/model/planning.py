"""From a bound model to its plan, and from a plan back to a choice of kernel for each site."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import zip_longest
from typing import Any, cast

from bankml.conformance.kernel_files import names_a_file
from bankml.errors import BankmlError
from bankml.matmul.threads import Threads
from bankml.model.binding import BoundModel
from bankml.model.choice import AnyKernel, Override, Site, overridden, resolve_at
from bankml.model.decoder import Decoder
from bankml.model.plan import Option, Plan, PlannedOp


def plan_of(model: BoundModel, threads: Threads, context: int) -> Plan:
    decoder = model.decoder
    ops = (
        PlannedOp(site.name, site.kind, site.shape, kernel.name, not _is_shipped(site, kernel))
        for site, kernel in model.kernels.items()
    )
    return Plan(
        1, threads.decode, threads.prefill, context, _options(decoder), tuple(ops), cast(Any, decoder.kv)
    )


def planned_kernels(plan: Plan, decoder: Decoder, overrides: Sequence[Override]) -> dict[Site, str]:
    """The plan must be of a model of this shape, and `overrides` must stand in for any custom kernel."""
    own = [(site.name, site.kind, site.shape) for site in decoder.sites]
    for theirs, ours in zip_longest([(op.site, op.op, op.shape) for op in plan.ops], own):
        if theirs != ours:
            raise BankmlError(f"the plan is of another model: it has {theirs} where this one has {ours}")
    for name, value in _options(decoder).items():
        if (planned := plan.options.get(name)) != value:
            raise BankmlError(
                f"the plan is of another model: its {name} is {planned!r:.60}, not {value!r:.60}"
            )
    replaced = overridden(decoder.sites, overrides)
    for site, op in zip(decoder.sites, plan.ops, strict=True):
        if (op.custom or names_a_file(op.kernel)) and site not in replaced:
            raise BankmlError(
                f"the plan runs the custom kernel {op.kernel!r} at {op.site}, and holds only its name, as no "
                "code is run from a plan. Name its file yourself, with --kernels FILE.py:NAME, or pass the "
                "kernel itself in `kernels`"
            )
    return {site: op.kernel for site, op in zip(decoder.sites, plan.ops, strict=True)}


def _options(decoder: Decoder) -> dict[str, Option]:
    config = decoder.config
    rope = {f"rope.{name}": value for name, value in asdict(config.rope).items()}
    own = {
        name: tuple(map(float, value)) if isinstance(value, list) else value
        for name, value in config.architecture.own_keys(config).items()
    }
    return {"architecture": config.architecture.name, "norm_epsilon": config.norm_epsilon, **rope, **own}


def _is_shipped(site: Site, kernel: AnyKernel) -> bool:
    try:
        return resolve_at(site, kernel.name) == kernel
    except BankmlError:
        return False
