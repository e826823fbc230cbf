"""Runs contenders against each other and records the samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bankml.bench.peak import peak_contender, peak_of
from bankml.bench.records import DECODE, FLOOR, GGML, MAX_DIFFERENCE, PREFILL, Agreement, Entry, Race, Section
from bankml.bench.refereeing import Between, run_refereed
from bankml.bench.workload import Job, total_bytes
from bankml.reference.ggml import dequantise
from bankml.timing import Contender, Pace, Sample


@dataclass(frozen=True)
class Case:
    """The contenders of one race, and what they multiply."""

    section: Section
    jobs: Sequence[Job]
    tokens: int
    in_cache: bool
    contenders: Sequence[Contender]


def run_races(cases: Sequence[Case], threads: int, pace: Pace, between: Between) -> list[Race]:
    """All in the same rounds, so that their figures can be compared. Rivals are in the first."""
    for case in cases:
        for contender in case.contenders:
            if contender.warm_up:
                contender.warm_up(threads)
    contenders = [
        replace(in_cache(each) if case.in_cache else each, is_rival=each.is_rival and case is cases[0])
        for case in cases
        for each in case.contenders
    ]
    peak = peak_contender(threads) if cases[0].section == PREFILL else None
    taken, conditions = run_refereed(contenders + ([peak] if peak else []), threads, pace, between)
    samples = iter(taken)
    return [
        Race(
            section=case.section,
            threads=threads,
            tokens=case.tokens,
            matmuls=tuple(job.index for job in case.jobs),
            nbytes=total_bytes(case.jobs),
            blocks=sum(job.matmul.blocks for job in case.jobs),
            in_cache=case.in_cache,
            entries=tuple(_matmul_entry(contender, case, next(samples)) for contender in case.contenders),
            conditions=conditions,
            precision=pace.precision if case is cases[0] else None,
            peak=peak_of(peak, taken[-1], threads) if peak else None,
        )
        for case in cases
        if case.contenders
    ]


def in_cache(contender: Contender) -> Contender:
    """Untimed passes come before each timed one, and do more than wake its threads."""
    return contender if contender.role == FLOOR else replace(contender, warm_up=contender.run)


def entry_of(contender: Contender, samples: Sequence[Sample]) -> Entry:
    return Entry(
        label=contender.label,
        role=contender.role,
        kernels=contender.kernels,
        bytes_read=contender.bytes_read,
        pass_ns=tuple(sample.ns for sample in samples),
        repeats=contender.repeats,
        timed_rows=contender.timed_rows,
        gpu_shares=contender.gpu_shares,
    )


def agreement(outputs: np.ndarray, expected: np.ndarray) -> Agreement:
    """Both are float32 (tokens, rows). Weights that hold a NaN or an infinity give one on both sides."""
    finite = np.isfinite(expected)
    same_bits = (outputs.view(np.uint32) == expected.view(np.uint32)) | np.isnan(outputs) & np.isnan(expected)
    worst: float | None = None
    if (np.isfinite(outputs) == finite).all():
        ours, theirs = outputs[finite].astype(np.float64), expected[finite].astype(np.float64)
        rms = np.sqrt(np.square(theirs).sum() / max(1, theirs.size))
        worst = float(f"{np.abs(ours - theirs).max(initial=0) / (rms or 1):.4g}")  # short, for run.json
    return Agreement(int(same_bits.sum()), same_bits.size, worst)


def _agreements(contender: Contender, case: Case) -> tuple[Agreement, ...]:
    baseline = next((other for other in case.contenders if other.role == GGML), None)
    if baseline is None or contender is baseline or not (contender.output and baseline.output):
        return ()
    pairs = ((contender.output(place), baseline.output(place)) for place in range(len(case.jobs)))
    each = tuple(
        _of_matmul(job, case.section, ours, theirs[:, : ours.shape[1]])
        for job, (ours, theirs) in zip(case.jobs, pairs, strict=True)
    )
    far = any(one.is_far(case.section) for one in each)
    return each if case.section in (DECODE, PREFILL) else (_merged(each).judged(case.section, far),)


def _of_matmul(job: Job, section: Section, ours: np.ndarray, theirs: np.ndarray) -> Agreement:
    """Rounding moves a row in proportion to its weights, and a trained matrix has a few very large rows."""
    found = agreement(ours, theirs)
    if not found.is_far(section) or found.worst_difference is None:
        return found
    ours, theirs = (np.nan_to_num(side, posinf=0, neginf=0).astype(np.float64) for side in (ours, theirs))
    differences = np.abs(ours - theirs).max(axis=0)
    suspects = np.flatnonzero(differences > MAX_DIFFERENCE * np.sqrt(np.square(theirs).mean()))
    # The activations are standard normal, so a row's length is the RMS of its outputs.
    lengths = (np.linalg.norm(dequantise(job.blocks[[row]], job.matmul.format)) for row in suspects)
    pairs = zip(differences[suspects], lengths, strict=True)
    return found.judged(section, any(difference > MAX_DIFFERENCE * length for difference, length in pairs))


def _merged(each: Sequence[Agreement]) -> Agreement:
    finite = [a.worst_difference for a in each if a.worst_difference is not None]
    worst = max(finite) if len(finite) == len(each) else None
    return Agreement(sum(a.exact_rows for a in each), sum(a.compared_rows for a in each), worst)


def _matmul_entry(contender: Contender, case: Case, samples: list[Sample]) -> Entry:
    keep_steps = case.section == DECODE or contender.timed_rows
    steps = [sample.mean(contender.split) for sample in samples] if contender.split and keep_steps else []
    return replace(
        entry_of(contender, samples),
        matmul_ns=tuple(nanoseconds(each[0]) for each in steps),
        preparation_ns=tuple(nanoseconds(each[1]) for each in steps if len(each) > 1),
        agreement=_agreements(contender, case),
    )


def nanoseconds(seconds: np.ndarray) -> tuple[int, ...]:
    return tuple(np.rint(seconds * 1e9).astype(np.int64).tolist())
