"""Why a run's figures should not be quoted, and which of its contenders are wrong."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bankml.bench.machine import OPENMP_VARIABLES, Usage
from bankml.bench.records import (
    OURS,
    WHOLE_MODEL,
    Conditions,
    Entry,
    Gpu,
    KernelCheck,
    Machine,
    Race,
    RunRecord,
    Software,
)
from bankml.matmul.cgroups import cpu_quota

MAX_OTHER_SHARE = 0.10  # of this process's CPUs, taken by other processes
MAX_STEAL_SHARE = 0.05  # of the race's threads, taken by a hypervisor
MAX_MAJOR_FAULTS = 200  # a few come from libraries' code on its first use
_TICK_SECONDS = 0.02  # the system counts each CPU's time in ticks, so a short race is allowed this much error


@dataclass(frozen=True)
class Timed:
    """As much of any other kind of race as its validity depends on."""

    section: str
    threads: int
    entries: tuple[Entry, ...]
    conditions: Conditions


def invalid_reasons(
    machine: Machine, software: Software, races: Sequence[Race | Timed], gpu: Gpu | None = None
) -> tuple[str, ...]:
    cpus = len(machine.affinity or ()) or machine.logical_cpus or 1
    reasons = [*_disturbances(races, cpus), *_disagreements(races)]
    if gpu and gpu.software:
        reasons.insert(0, f"{gpu.name} is a software renderer, whose speed says nothing of a GPU's")
    if paged := [race.section for race in races if race.conditions.major_faults > MAX_MAJOR_FAULTS]:
        reasons.append(f"pages were read from disk during the timing of: {', '.join(dict.fromkeys(paged))}")
    most = max(race.threads for race in races)
    reasons += _too_few_cpus(most, cpus, machine.cpu_quota or math.inf)
    reasons += openmp_reasons(software, most) if software.ggml_flags is not None else ()
    return tuple(dict.fromkeys(reasons))


def openmp_reasons(software: Software, threads: int) -> list[str]:
    changed = [name for name in OPENMP_VARIABLES if name in software.environment and threads > 1]
    return [f"{name} is set, so ggml's threads are not at their defaults" for name in changed]


def wrong_contenders(record: RunRecord) -> dict[str, str]:
    """By label, why each contender that is known to be wrong gets no speed. Some were never timed."""
    wrong: dict[str, str] = {}
    for race in record.races:
        for entry in race.far_from_ggml():
            wrong.setdefault(entry.label, _how_far(race, entry))
    timed = {entry.label for race in record.races for entry in race.entries}
    for check in record.checks:
        if not check.passed:
            kernel = f"{check.kernel} for {check.format}"
            # Where a record does not say who used the kernel, its own name is the label, if that is free.
            for label in check.contenders or [kernel if check.kernel in timed else check.kernel]:
                wrong.setdefault(label, failure_of(check))
    return wrong


def uncompared(record: RunRecord) -> list[str]:
    """Those of ours that have a speed on the whole model, though their logits never met llama.cpp's."""
    entries = [entry for race in record.section(*WHOLE_MODEL) for entry in race.with_role(OURS)]
    compared = {entry.label for entry in entries if entry.agreement}
    return list(dict.fromkeys(entry.label for entry in entries if entry.label not in compared))


def failure_of(check: KernelCheck) -> str:
    return f"{check.kernel} for {check.format} failed its check: {next(iter(check.failures), 'no reason')}"


def request_disturbances(conditions: Conditions, threads: int, cpus: int) -> list[str]:
    reasons = [
        f"{who} took {used:.2f} of the {cpus} CPUs" for who, used in _takers(conditions, threads, cpus)
    ]
    reasons += ["pages were read from disk"] * (conditions.major_faults > MAX_MAJOR_FAULTS)
    return reasons + _too_few_cpus(threads, cpus, cpu_quota())


def is_disturbed(window: Conditions | Usage, threads: int) -> bool:
    return any(_takers(window, threads, len(os.sched_getaffinity(0))))


def _too_few_cpus(threads: int, cpus: int, quota: float) -> list[str]:
    """Throttling stops a process for tens of milliseconds at a time, in whoever's turn it falls."""
    shared = f"{threads} threads shared {cpus} CPUs"
    throttled = f"a quota of {quota:.3g} CPUs is too small for a thread count of {threads}"
    return [shared] * (threads > cpus) + [throttled] * (threads > quota)


def _takers(conditions: Conditions | Usage, threads: int, cpus: int) -> Iterator[tuple[str, float]]:
    """Whoever took more CPUs than is tolerated, and how many."""
    for culprit, seconds, tolerated in (
        ("other processes", conditions.other_cpu_seconds, MAX_OTHER_SHARE * cpus),
        ("the hypervisor", conditions.steal_seconds, MAX_STEAL_SHARE * threads),
    ):
        if (taken := (seconds or 0) - _TICK_SECONDS * cpus) > tolerated * conditions.seconds:
            yield culprit, taken / conditions.seconds


def _disturbances(races: Sequence[Race | Timed], cpus: int) -> Iterator[str]:
    taken = defaultdict(list)
    for race in races:
        for culprit, used in _takers(race.conditions, race.threads, cpus):
            taken[culprit].append((used, race.section))
    for culprit, disturbed in taken.items():
        sections = ", ".join(dict.fromkeys(section for _, section in disturbed))
        worst, _ = max(disturbed)
        yield f"{culprit} took up to {worst:.2f} of the {cpus} CPUs during the timing of: {sections}"


def _disagreements(races: Sequence[Race | Timed]) -> Iterator[str]:
    for race in races:
        for entry in race.entries:
            if any(agreement.is_far(race.section) for agreement in entry.agreement):
                yield f"the {race.section} outputs of {entry.label!r} are far from ggml's on this model"


def _how_far(race: Race, entry: Entry) -> str:
    what, whose = ("logits", "llama.cpp") if race.section in WHOLE_MODEL else ("outputs", "ggml")
    differences = [a.worst_difference for a in entry.agreement if a.is_far(race.section)]
    finite = [difference for difference in differences if difference is not None]
    detail = f"by up to {max(finite):.2g} times their RMS" if finite else "only one side's are finite"
    return f"its {race.section} {what} are far from {whose}'s on this model ({detail})"
