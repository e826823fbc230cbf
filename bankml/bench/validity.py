"""Why a run's figures should not be quoted."""

from collections.abc import Iterator, Sequence

from bankml.bench.machine import OPENMP_VARIABLES
from bankml.bench.records import WHOLE_MODEL, Machine, Race, Software

MAX_OTHER_SHARE = 0.10  # of this process's CPUs, taken by other processes
MAX_STEAL_SHARE = 0.05  # of the race's threads, taken by a hypervisor
# Of the RMS output. Rounding activations in another way moves an output by about 0.03 at most.
MAX_DIFFERENCE = 0.25
# Of the RMS logit. Roundings compound through the layers, but unrelated logits differ by 3 or more.
MAX_LOGIT_DIFFERENCE = 1.5
MAX_MAJOR_FAULTS = 200  # a few come from libraries' code on its first use
_TICK_SECONDS = 0.02  # the system counts each CPU's time in ticks, so a short race is allowed this much error


def invalid_reasons(machine: Machine, software: Software, races: Sequence[Race]) -> tuple[str, ...]:
    cpus = len(machine.affinity or ()) or machine.logical_cpus or 1
    reasons = [*_disturbances(races, cpus), *_disagreements(races)]
    if paged := [race.section for race in races if race.conditions.major_faults > MAX_MAJOR_FAULTS]:
        reasons.append(f"pages were read from disk during the timing of: {', '.join(dict.fromkeys(paged))}")
    if (most := max(race.threads for race in races)) > cpus:
        reasons.append(f"{most} threads shared {cpus} CPUs")
    if software.ggml_flags is not None and most > 1:
        changed = [name for name in OPENMP_VARIABLES if name in software.environment]
        reasons += [f"{name} is set, so ggml's threads are not at their defaults" for name in changed]
    return tuple(dict.fromkeys(reasons))


def _disturbances(races: Sequence[Race], cpus: int) -> Iterator[str]:
    def cores(race: Race, seconds: float | None) -> float:
        return ((seconds or 0) - _TICK_SECONDS * cpus) / race.conditions.seconds

    others = [(cores(race, race.conditions.other_cpu_seconds), race) for race in races]
    stolen = [(cores(race, race.conditions.steal_seconds), race) for race in races]
    for culprit, disturbed in (
        ("other processes", [(used, race) for used, race in others if used > MAX_OTHER_SHARE * cpus]),
        ("the hypervisor", [(used, race) for used, race in stolen if used > MAX_STEAL_SHARE * race.threads]),
    ):
        if disturbed:
            sections = ", ".join(dict.fromkeys(race.section for _, race in disturbed))
            worst = max(used for used, _ in disturbed)
            yield f"{culprit} took up to {worst:.2f} of the {cpus} CPUs during the timing of: {sections}"


def _disagreements(races: Sequence[Race]) -> Iterator[str]:
    for race in races:
        limit = MAX_LOGIT_DIFFERENCE if race.section in WHOLE_MODEL else MAX_DIFFERENCE
        for entry in race.entries:
            if any(a.worst_difference is None or a.worst_difference > limit for a in entry.agreement):
                yield f"the {race.section} outputs of {entry.label!r} are far from ggml's on this model"
