"""Runs contenders against each other and records the samples."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np

from bankml.bench import machine
from bankml.bench.contenders import Contender
from bankml.bench.records import DECODE, FLOOR, GGML, MAX_DIFFERENCE, PREFILL, Agreement, Entry, Race, Section
from bankml.bench.timing import PAUSE_SECONDS, Lap, Runner, interleave, workers_apart
from bankml.bench.workload import Job, total_bytes
from bankml.reference.ggml import dequantise
from bankml.reference.threadpools import pause_threadpools, threadpool


@dataclass(frozen=True)
class Field:
    """The contenders of one race, and what they multiply."""

    section: Section
    jobs: Sequence[Job]
    tokens: int
    in_cache: bool
    contenders: Sequence[Contender]


def run_races(
    fields: Sequence[Field],
    threads: int,
    budget_seconds: float,
    counts: Sequence[int],
    before_round: Callable[[float], None],
) -> list[Race]:
    """All in the same rounds, so that their figures can be set against each other."""
    runners = [_runner(contender, field, threads) for field in fields for contender in field.contenders]
    for field in fields:
        for contender in field.contenders:
            contender.wake(threads)
    pause_threadpools()
    watched = machine.watch()
    pause = PAUSE_SECONDS if threads > 1 else 0
    laps = iter(interleave(runners, budget_seconds, pause, before_round, counts=counts))
    conditions = watched()
    return [
        Race(
            section=field.section,
            threads=threads,
            tokens=field.tokens,
            matmuls=tuple(job.index for job in field.jobs),
            nbytes=total_bytes(field.jobs),
            blocks=sum(job.matmul.blocks for job in field.jobs),
            in_cache=field.in_cache,
            entries=tuple(_entry(contender, field, next(laps)) for contender in field.contenders),
            conditions=conditions,
        )
        for field in fields
        if field.contenders
    ]


def _runner(contender: Contender, field: Field, threads: int) -> Runner:
    """In cache, untimed passes come before each timed one. Otherwise only the side's threads are woken."""
    warm_up = contender.run if field.in_cache and contender.role != FLOOR else contender.wake
    return runner_of(contender, threads, partial(warm_up, threads))


def runner_of(contender: Contender, threads: int, warm_up: Callable[[], object]) -> Runner:
    setting = partial(ggml_turn, threads) if contender.role == GGML else nullcontext
    return Runner(partial(contender.run, threads), warm_up, setting)


@contextmanager
def ggml_turn(threads: int) -> Iterator[None]:
    """ggml's workers have CPUs of their own during its turn, and leave them to the next side after it."""
    threadpool(threads)  # workers that started any later would inherit this thread's one CPU
    try:
        with workers_apart(threads):
            yield
    finally:
        pause_threadpools()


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


def _agreements(contender: Contender, field: Field) -> tuple[Agreement, ...]:
    baseline = next((other for other in field.contenders if other.role == GGML), None)
    if baseline is None or contender is baseline or not (contender.output and baseline.output):
        return ()
    pairs = ((contender.output(place), baseline.output(place)) for place in range(len(field.jobs)))
    each = tuple(
        _of_matmul(job, field.section, ours, theirs[:, : ours.shape[1]])
        for job, (ours, theirs) in zip(field.jobs, pairs, strict=True)
    )
    far = any(one.is_far(field.section) for one in each)
    return each if field.section in (DECODE, PREFILL) else (_merged(each).judged(field.section, far),)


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


def _entry(contender: Contender, field: Field, laps: list[Lap]) -> Entry:
    keep_steps = field.section == DECODE or contender.timed_rows
    steps = [contender.split(lap.result) for lap in laps] if contender.split and keep_steps else []
    return Entry(
        label=contender.label,
        role=contender.role,
        kernels=contender.kernels,
        bytes_read=contender.bytes_read,
        pass_ns=tuple(pass_ns(contender, lap) for lap in laps),
        repeats=contender.repeats,
        matmul_ns=tuple(nanoseconds(matmuls) for matmuls, _ in steps),
        preparation_ns=tuple(nanoseconds(preparation) for _, preparation in steps if preparation is not None),
        timed_rows=contender.timed_rows,
        agreement=_agreements(contender, field),
        gpu_shares=contender.gpu_shares,
    )


def pass_ns(contender: Contender, lap: Lap) -> int:
    return max(1, round(contender.native_seconds(lap.result) * 1e9)) if contender.native_seconds else lap.ns


def nanoseconds(seconds: np.ndarray) -> tuple[int, ...]:
    return tuple(np.rint(seconds * 1e9).astype(np.int64).tolist())
