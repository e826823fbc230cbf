"""Races a model's kernel variants and thread counts, and saves the winners for this machine."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bankml.bench import kernel_sets, machine
from bankml.bench.contenders import our_contender, wake_our_threads
from bankml.bench.matmuls import PREFILL_TOKENS
from bankml.bench.measure import file_of
from bankml.bench.options import FULL, PRECISION
from bankml.bench.races import Case, run_races
from bankml.bench.records import DECODE, PREFILL, Race, Section
from bankml.bench.refereeing import Between
from bankml.bench.statistics import Ratio, paired_ratio
from bankml.bench.validity import invalid_reasons
from bankml.bench.workload import Job, first_layers, formats_by_bytes, of_format, sliced, token_workload
from bankml.errors import BankmlError
from bankml.matmul.catalogue import ladder, variants
from bankml.matmul.rungs import runs_here
from bankml.matmul.threads import resolve_threads, usable_cpus
from bankml.matmul.tuned import Winner, save_winners
from bankml.progress import Bar
from bankml.timing import Contender, Pace
from bankml_kernels.matmul.kernel import Kernel

_TOKENS: dict[Section, int] = {DECODE: 1, PREFILL: PREFILL_TOKENS}
_RACE_SECONDS = 8


@dataclass(frozen=True)
class Finding:
    """`decode` and `prefill` are the winning kernel's speed over the default's."""

    format: str
    winner: Winner
    default: str
    decode: float
    prefill: float
    tried: int
    failed: tuple[str, ...]

    def __str__(self) -> str:
        kernel = self.winner.kernel
        threads = self.winner.threads
        prefill_threads = self.winner.prefill_threads
        gain = f"{self.decode:.2f}x {self.default} in decode and {self.prefill:.2f}x in prefill"
        failed = f" {', '.join(self.failed)} failed the check." if self.failed else ""
        return (
            f"{self.format}: {kernel} is the best of {self.tried} kernels "
            f"({'the default' if kernel == self.default else gain}). "
            f"Threads: {threads} for decode, {prefill_threads} for prefill.{failed}"
        )


def tune(source: str | os.PathLike[str], quick: bool = False, progress: bool = True) -> list[Finding]:
    """One finding for each of the model's formats that has a tuned kernel. A disturbed run saves nothing."""
    _, jobs = token_workload(file_of(source, progress))
    host, tuner = machine.describe_machine(), _Tuner(0 if quick else _RACE_SECONDS, [])
    nbytes = machine.streamed_bytes(host)
    tunable = [format for format in formats_by_bytes(jobs) if ladder(format)[-1].features]
    if not tunable:
        raise BankmlError("none of this model's formats has a tuned kernel on this CPU")
    findings = [
        _tune(format, first_layers(of_format(jobs, format), nbytes, FULL.subset_weights), tuner)
        for format in Bar(tunable, "Tuning", disable=not progress)
    ]
    if reasons := invalid_reasons(host, machine.describe_software(None), tuner.races):
        raise BankmlError(f"the tuning was disturbed, so nothing was saved: {reasons[0]}")
    save_winners({finding.format: finding.winner for finding in findings})
    return findings


def best(decode: Sequence[Ratio], prefill: Sequence[Ratio]) -> int:
    """The first is the default. Another wins only if it is clearly faster at a job and slower at neither."""
    clear = [
        place
        for place, pair in enumerate(zip(decode, prefill, strict=True))
        if {"faster"} <= {ratio.verdict for ratio in pair} <= {"faster", "no difference"}
    ]
    return max(clear, key=lambda place: decode[place].median * prefill[place].median, default=0)


@dataclass(frozen=True)
class _Tuner:
    seconds: float
    races: list[Race]

    def ratios(
        self, section: Section, jobs: Sequence[Job], sides: Sequence[Contender], threads: int
    ) -> list[Ratio]:
        """Of each side to the first. Their copies of the weights push each other out of the cache."""
        case = Case(section, jobs, _TOKENS[section], False, sides)
        (race,) = run_races([case], threads, Pace(self.seconds, PRECISION), Between())
        self.races.append(race)
        return [paired_ratio(race.entries[0].pass_ns, entry.pass_ns) for entry in race.entries]


def _tune(format: str, jobs: Sequence[Job], tuner: _Tuner) -> Finding:
    default, cores = ladder(format)[-1], resolve_threads(None)
    rungs = [rung for rung in reversed(ladder(format)) if rung.features]
    candidates = [*rungs, *(k for k in variants(format) if k.features >= default.features and runs_here(k))]
    passed = [kernel for kernel in candidates if kernel_sets.check(kernel).passed]
    if default not in passed:
        raise BankmlError(f"{format} kernel {default.name!r} fails its check, so nothing is tuned against it")
    decode, prefill = (
        tuner.ratios(section, jobs, [_contender(kernel, jobs, section) for kernel in passed], cores)
        for section in _TOKENS
    )
    place = best(decode, prefill)
    counts = (_best_threads(passed[place], jobs, section, cores, tuner) for section in _TOKENS)
    return Finding(
        format=format,
        winner=Winner(passed[place].name, *counts),
        default=default.name,
        decode=decode[place].median,
        prefill=prefill[place].median,
        tried=len(passed),
        failed=tuple(kernel.name for kernel in candidates if kernel not in passed),
    )


def _best_threads(kernel: Kernel, jobs: Sequence[Job], section: Section, cores: int, tuner: _Tuner) -> int:
    counts = list(dict.fromkeys([cores, usable_cpus(), *(max(1, cores * part // 4) for part in (3, 2, 1))]))
    sides = [_on_threads(_contender(kernel, jobs, section), count) for count in counts]
    ratios = tuner.ratios(section, jobs, sides, max(counts))
    return counts[best(ratios, ratios)]


def _contender(kernel: Kernel, jobs: Sequence[Job], section: Section) -> Contender:
    side, tokens = kernel_sets.KernelSet(kernel.name, {kernel.format: kernel}), _TOKENS[section]
    return our_contender(side, sliced(jobs, tokens, resolve_threads(None)), tokens, 1, 0)


def _on_threads(side: Contender, count: int) -> Contender:
    return replace(side, run=lambda _: side.run(count), warm_up=lambda _: wake_our_threads(count))
