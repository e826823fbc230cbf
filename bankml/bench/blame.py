"""Ties a wrong kernel to every contender that uses it, in whichever section it was found out."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from bankml.bench.kernel_sets import KernelSet, distinct_kernels
from bankml.bench.records import WHOLE_MODEL, KernelCheck, Model, Race
from bankml.conformance.draft import Version
from bankml_kernels.matmul.kernel import Kernel


def blamed(
    checks: Mapping[Any, KernelCheck], kernel_sets: Sequence[KernelSet], races: Sequence[Race], model: Model
) -> list[KernelCheck]:
    """`checks` is by kernel. One that is far from ggml on a matmul of the model fails after all."""
    far, results = _far_kernels(kernel_sets, races, model), []
    for kernel, problem in far.items():
        if isinstance(kernel, Version):
            kernel.trials.condemn(problem)
    for kernel, check in checks.items():
        failures = (*check.failures, *([far[kernel]] if kernel in far else []))
        users = dict.fromkeys(side.label for side in kernel_sets if kernel in distinct_kernels([side]))
        passed = check.passed and kernel not in far
        results.append(
            replace(check, passed=passed, failures=failures, contenders=() if passed else (*users,))
        )
    return results


def _far_kernels(kernel_sets: Sequence[KernelSet], races: Sequence[Race], model: Model) -> dict[Kernel, str]:
    """Logits accuse no single kernel, so they count against their own contender only."""
    sides = {side.label: side for side in reversed(kernel_sets)}
    far: dict[Kernel, str] = {}
    for race in (race for race in races if race.section not in WHOLE_MODEL):
        for entry in (entry for entry in race.entries if entry.label in sides):
            # A ladder has one agreement for all its matmuls, and one kernel for them too.
            for index, agreement in zip(race.matmuls, entry.agreement, strict=False):
                if agreement.is_far(race.section):
                    kernel = sides[entry.label].kernel_for(model.matmuls[index])
                    far.setdefault(kernel, f"its {race.section} outputs are far from ggml's on this model")
    return far
