"""Decides which kernel each contender runs for each format, and checks it before anything is timed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from bankml.bench import conformance
from bankml.bench.records import GGML, KernelCheck
from bankml.errors import BankmlError
from bankml.matmul.catalogue import ladder, resolve_kernel
from bankml.matmul.generic import GENERIC
from bankml_kernels.kernel import GGML_ORDER, Kernel

KernelChoice = str | Kernel


@dataclass(frozen=True)
class Lineup:
    label: str
    kernels: dict[str, Kernel]  # by format


def lineups(choices: KernelChoice | Sequence[KernelChoice] | None, formats: Sequence[str]) -> list[Lineup]:
    """`formats` starts with the model's main one. Formats that a choice does not cover run "fast"."""
    if choices is None:
        choices = ["fast", "exact"] if _has_exact(formats[0]) else ["fast"]
    if isinstance(choices, str | Kernel):
        choices = [choices]
    if (
        not isinstance(choices, Sequence)
        or not choices
        or not all(isinstance(c, str | Kernel) for c in choices)
    ):
        raise BankmlError(f"kernels must be a name, a Kernel or a list of these, not {choices!r}")
    chosen: dict[str, Lineup] = {}
    for choice in choices:
        name = choice.lower() if isinstance(choice, str) else choice.name
        label = next(label for label in _labels(name) if label not in (*chosen, GGML))
        chosen[label] = Lineup(label, _resolved(choice, formats))
    return list(chosen.values())


def ladder_lineups(formats: Sequence[str]) -> list[Lineup]:
    """Every rung for the first of `formats` that has a ladder."""
    for format in formats:
        if resolve_kernel(format, "fast").name != GENERIC:
            return [Lineup(rung.name, {format: rung}) for rung in ladder(format)]
    return []


def distinct_kernels(lineups: Sequence[Lineup]) -> list[Kernel]:
    return list(dict.fromkeys(kernel for lineup in lineups for kernel in lineup.kernels.values()))


def check(kernel: Kernel) -> KernelCheck:
    result = conformance.check(kernel)
    return KernelCheck(kernel.format, kernel.name, bool(result.passed), tuple(result.failures), result.cases)


def passing(lineups: Sequence[Lineup], checks: dict[Kernel, KernelCheck]) -> list[Lineup]:
    return [lineup for lineup in lineups if all(checks[kernel].passed for kernel in lineup.kernels.values())]


def _labels(name: str) -> Iterator[str]:
    yield name
    yield from (f"{name} ({number})" for number in count(2))


def _has_exact(format: str) -> bool:
    try:
        return resolve_kernel(format, "exact").order == GGML_ORDER
    except BankmlError:
        return False


def _resolved(choice: KernelChoice, formats: Sequence[str]) -> dict[str, Kernel]:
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
