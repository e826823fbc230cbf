"""Runs contenders against each other and records the samples."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from bankml.bench import machine
from bankml.bench.contenders import Contender
from bankml.bench.records import DECODE, FLOOR, GGML, Agreement, Entry, Race, Section
from bankml.bench.timing import PAUSE_SECONDS, Lap, Runner, interleave
from bankml.bench.workload import Job, total_bytes


def run_race(
    section: Section,
    jobs: Sequence[Job],
    contenders: Sequence[Contender],
    *,
    threads: int,
    tokens: int,
    in_cache: bool,
    budget_seconds: float,
    on_progress: Callable[[float], None],
) -> Race:
    """In cache, an untimed pass comes before each timed one. Otherwise only the side's threads are woken."""
    runners = [
        Runner(partial(c.run, threads), partial(c.run if in_cache and c.role != FLOOR else c.wake, threads))
        for c in contenders
    ]
    watched = machine.watch()
    laps = interleave(runners, budget_seconds, PAUSE_SECONDS if threads > 1 else 0, on_progress)
    conditions = watched()
    baseline = next((contender for contender in contenders if contender.role == GGML), None)
    return Race(
        section=section,
        threads=threads,
        tokens=tokens,
        matmuls=tuple(job.index for job in jobs),
        nbytes=total_bytes(jobs),
        blocks=sum(job.matmul.blocks for job in jobs),
        in_cache=in_cache,
        entries=tuple(
            _entry(contender, own, section == DECODE, _agreements(contender, baseline, len(jobs)))
            for contender, own in zip(contenders, laps, strict=True)
        ),
        conditions=conditions,
    )


def agreement(outputs: np.ndarray, expected: np.ndarray) -> Agreement:
    """Both are float32 (tokens, rows). Weights that hold a NaN or an infinity give one on both sides."""
    finite = np.isfinite(expected)
    same_bits = (outputs.view(np.uint32) == expected.view(np.uint32)) | np.isnan(outputs) & np.isnan(expected)
    worst: float | None = None
    if (np.isfinite(outputs) == finite).all():
        ours, theirs = outputs[finite].astype(np.float64), expected[finite].astype(np.float64)
        rms = np.sqrt(np.square(theirs).sum() / max(1, theirs.size))
        worst = float(np.abs(ours - theirs).max(initial=0) / (rms or 1))
    return Agreement(int(same_bits.sum()), same_bits.size, worst)


def _agreements(contender: Contender, baseline: Contender | None, matmuls: int) -> tuple[Agreement, ...]:
    if baseline is None or contender is baseline or not (contender.output and baseline.output):
        return ()
    pairs = ((contender.output(place), baseline.output(place)) for place in range(matmuls))
    return tuple(agreement(ours, theirs[:, : ours.shape[1]]) for ours, theirs in pairs)


def _entry(
    contender: Contender, laps: list[Lap], keep_steps: bool, agreements: tuple[Agreement, ...]
) -> Entry:
    keep_steps = keep_steps or bool(contender.timed_rows)
    steps = [contender.split(lap.result) for lap in laps] if contender.split and keep_steps else []
    return Entry(
        label=contender.label,
        role=contender.role,
        kernels=contender.kernels,
        bytes_read=contender.bytes_read,
        pass_ns=tuple(lap.ns for lap in laps),
        repeats=contender.repeats,
        matmul_ns=tuple(_nanoseconds(matmuls) for matmuls, _ in steps),
        preparation_ns=tuple(
            _nanoseconds(preparation) for _, preparation in steps if preparation is not None
        ),
        timed_rows=contender.timed_rows,
        agreement=agreements,
    )


def _nanoseconds(seconds: np.ndarray) -> tuple[int, ...]:
    return tuple(np.rint(seconds * 1e9).astype(np.int64).tolist())
