"""The kernels that a user enters in a race, each with what its check found."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from bankml.bench import kernel_sets, machine
from bankml.bench.progress import Progress
from bankml.bench.records import GGML
from bankml.conformance import draft
from bankml.conformance.draft import Draft, Version, as_draft
from bankml.conformance.op_check import check_op
from bankml.conformance.ops.spec import NamedCall
from bankml.conformance.result import Conformance, Shape, failed, kind_of, together
from bankml.conformance.saving import Source, source_of
from bankml.errors import BankmlError, KernelFaultError

MAX_KERNELS = 64
_MEMORY_OVERHEAD = 1.1


@dataclass(frozen=True)
class Candidate:
    label: str
    check: Conformance
    parameters: dict[str, Any] = field(default_factory=dict)  # in a sweep
    source: Source | None = None  # of a user's kernel, as it was entered

    @property
    def kernel(self) -> Any:
        """The version of the code that was checked and timed."""
        return self.check.kernel

    def condemned(self, problem: str) -> "Candidate":
        """By the race itself. That stays with this version of the code."""
        if isinstance(self.kernel, Version):
            self.kernel.trials.condemn(problem)
        return replace(self, check=together(self.kernel, [self.check, failed(self.kernel, problem)]))

    def after(self, calls: Sequence[NamedCall]) -> "Candidate":
        """Guarded and checked on the very calls of an op that are to be timed."""
        if not isinstance(self.kernel, Version):
            return replace(self, check=together(self.kernel, [self.check, check_op(self.kernel, calls)]))
        with suppress(KernelFaultError):  # its trials hold the fault
            self.kernel.trials.meet_calls(calls)
        return replace(self, check=self.kernel.conformance)


def raced_kind(kernels: Sequence[Any]) -> str:
    """The one format or op that they are for."""
    if not 1 <= len(kernels) <= MAX_KERNELS:
        raise BankmlError(f"a race takes from 1 to {MAX_KERNELS} kernels, not {len(kernels)}")
    kind, *others = kinds = dict.fromkeys(kind_of(as_draft(kernel)) for kernel in kernels)
    if others:
        raise BankmlError(f"kernels race on one format or op, and these are for {', '.join(kinds)}")
    return kind


def checked_candidates(
    kernels: Sequence[Any], shapes: Collection[Shape], told: Progress, swept: Sequence[dict[str, Any]]
) -> tuple[Candidate, ...]:
    """In a sweep, a kernel that does not compile fails its check, and the others go on."""
    candidates: list[Candidate] = []
    for place, kernel in enumerate(map(as_draft, kernels)):
        told.stage(f"Checking {kernel.name}")
        label = kernel_sets.unused_label(kernel.name, [GGML, *(candidate.label for candidate in candidates)])
        try:
            result = draft.check(kernel, shapes)
        except BankmlError as error:
            if not swept:
                raise
            result = failed(kernel, str(error))
        assert not (result.passed and isinstance(result.kernel, Draft))  # what was checked is what is timed
        source = source_of(result.kernel) if isinstance(result.kernel, Draft | Version) else None
        candidates.append(Candidate(label, result, swept[place] if swept else {}, source))
    return tuple(candidates)


def require_memory(nbytes: float) -> None:
    machine.require_memory(_MEMORY_OVERHEAD * nbytes, "race", "Race fewer kernels, or pass ladder=False")
