"""A whole benchmark: plan it, check the kernels, run each race, and return the record."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Never

from tqdm.auto import tqdm

from bankml import reference
from bankml.bench import baselines, lineup, machine, records
from bankml.bench.contenders import Contender, our_contender, uses_generic
from bankml.bench.lineup import KernelChoice, Lineup
from bankml.bench.races import Field, run_races
from bankml.bench.records import CEILING, DECODE, LADDER, LADDER_CEILING, PREFILL, Race, RunRecord, Section
from bankml.bench.validity import invalid_reasons
from bankml.bench.workload import Job, first_layers, formats_by_bytes, token_workload, total_bytes
from bankml.errors import BankmlError
from bankml.gguf import open_model, resolve_source
from bankml.matmul.threads import resolve_threads

PREFILL_TOKENS = 32
MIN_FLOOR_BYTES = 256 * 2**20
_CEILING_REPEATS = 32  # so that starting a pass is nothing beside it
_CEILINGS: dict[Section, Section] = {DECODE: CEILING, LADDER: LADDER_CEILING}
_WHOLE_TILES = 32  # rows; a multiple of the tiles of every kernel, so that none is timed on padding
_OVERHEAD = 1.1  # repacked weights are padded, and outputs and packing need room too


@dataclass(frozen=True)
class Effort:
    budget_seconds: dict[Section, float]  # for each race; it runs its fewest rounds even if they take longer
    subset_weights: int  # prefill and the ladder stop taking layers here, however large the cache
    prefill_counts: slice  # which of the thread counts
    generic_weights: int  # how many weights the generic kernel multiplies in one pass


FULL = Effort({DECODE: 22, PREFILL: 14, LADDER: 14}, 2**30, slice(None), 2**25)
QUICK = Effort({DECODE: 2, PREFILL: 0, LADDER: 0}, 2**28, slice(-1, None), 2**23)


@dataclass(frozen=True)
class Heat:
    """Races that share their contenders, and so their copies of the weights."""

    section: Section
    jobs: Sequence[Job]
    lineups: Sequence[Lineup]
    thread_counts: Sequence[int]


def measure(
    source: str | os.PathLike[str],
    threads: int | Sequence[int] | None = None,
    quick: bool = False,
    kernels: KernelChoice | Sequence[KernelChoice] | None = None,
    progress: bool = True,
) -> RunRecord:
    counts, effort = thread_counts(threads), QUICK if quick else FULL
    build = reference.build_info() if reference.available() else None
    file = open_model(resolve_source(source, progress))
    start, host = time.perf_counter(), machine.describe_machine()
    model, jobs = token_workload(file)
    formats = formats_by_bytes(jobs)
    chosen, rungs = lineup.lineups(kernels, formats), lineup.ladder_lineups(formats)
    floor_bytes = max(MIN_FLOOR_BYTES, 2 * machine.STREAM_FACTOR * machine.last_level_bytes(host))
    _refuse_if_too_large(list(plan(jobs, chosen, rungs, counts, host, effort)), floor_bytes, bool(build))

    unchecked = tqdm(
        lineup.distinct_kernels([*chosen, *rungs]), "Checking kernels", disable=not progress, leave=False
    )
    checks = {kernel: lineup.check(kernel) for kernel in unchecked}
    heats = list(
        plan(jobs, lineup.passing(chosen, checks), lineup.passing(rungs, checks), counts, host, effort)
    )
    floor = baselines.floor_contenders(floor_bytes)
    races = _run_heats(heats, floor, host, effort, bool(build), progress)

    software = machine.describe_software(build)
    return RunRecord(
        version=records.RUN_VERSION,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        quick=bool(quick),
        seconds=time.perf_counter() - start,
        invalid_reasons=(*(build.invalid_reasons if build else ()), *invalid_reasons(host, software, races)),
        model=model,
        machine=host,
        software=software,
        checks=tuple(checks.values()),
        races=tuple(races),
    )


def thread_counts(threads: int | Sequence[int] | None) -> list[int]:
    """By default 1, the default count, and half of it once that says something new."""
    if threads is None:
        most = resolve_threads(None)
        return sorted({1, max(1, most // 2), most})
    asked = list(threads) if isinstance(threads, Sequence) and not isinstance(threads, str) else [threads]
    if not asked:
        raise BankmlError("threads is empty; give at least one thread count")
    return sorted({resolve_threads(count) for count in asked})


def plan(
    jobs: Sequence[Job],
    chosen: Sequence[Lineup],
    rungs: Sequence[Lineup],
    counts: Sequence[int],
    host: records.Machine,
    effort: Effort,
) -> Iterator[Heat]:
    limits = machine.STREAM_FACTOR * machine.last_level_bytes(host), effort.subset_weights
    yield Heat(DECODE, jobs, chosen, counts)
    if chosen:
        # A prompt needs the output matrix for its last token only.
        prompt_jobs = [job for job in jobs if job.matmul.kind != "output"] or jobs
        yield Heat(PREFILL, first_layers(prompt_jobs, *limits), chosen, counts[effort.prefill_counts])
    if rungs:
        (format,) = rungs[0].kernels
        own = [job for job in jobs if job.matmul.format == format]
        yield Heat(LADDER, first_layers(own, *limits), rungs, [1])


def _cached_slice(jobs: Sequence[Job], format: str, threads: int, host: records.Machine) -> Job:
    """Rows of the format's commonest width that half fill each thread's level 2 cache."""
    own = [job for job in jobs if job.matmul.format == format]
    widths = Counter[int]()
    for job in own:
        widths[job.matmul.cols] += job.matmul.nbytes
    job = max(own, key=lambda job: (widths[job.matmul.cols], job.matmul.rows))
    rows = (host.level_2_bytes or machine.ASSUMED_LEVEL_2_BYTES) // 2 // job.blocks.shape[1]
    return job.first_rows(max(1, round(rows / _WHOLE_TILES)) * _WHOLE_TILES * threads)


def _refuse_if_too_large(heats: Sequence[Heat], floor_bytes: int, with_ggml: bool) -> None:
    def copies_bytes(heat: Heat) -> int:
        ours = [job for side in heat.lineups for job in heat.jobs if not uses_generic(side, job)]
        baselines = with_ggml * (2 if heat.section == LADDER else 1)
        return total_bytes(ours) + baselines * total_bytes(heat.jobs)

    needed = floor_bytes + _OVERHEAD * max(map(copies_bytes, heats))
    if needed > (available := machine.available_memory_bytes()):
        raise BankmlError(
            f"this benchmark needs about {needed / 1e9:.1f} GB of memory, as each contender holds its own "
            f"copy of the weights, and {available / 1e9:.1f} GB is free. Free some, use a smaller model or "
            'format, or race fewer kernels: bankml.benchmark(source, kernels="fast")'
        )


def _run_heats(
    heats: Sequence[Heat],
    floor: Sequence[Contender],
    host: records.Machine,
    effort: Effort,
    with_ggml: bool,
    progress: bool,
) -> list[Race]:
    races: list[Race] = []
    model_fits_cache = total_bytes(heats[0].jobs) <= machine.last_level_bytes(host)
    total = sum(FULL.budget_seconds[heat.section] * len(heat.thread_counts) for heat in heats)
    with tqdm(total=total, disable=not progress, bar_format="{l_bar}{bar}| {elapsed}", leave=False) as bar:
        for heat in heats:
            bar.set_description(f"Preparing {heat.section}")
            tokens = PREFILL_TOKENS if heat.section == PREFILL else 1
            sides = _contenders(heat, heat.jobs, tokens, 1, effort, with_ggml)
            sides += floor if heat.section in _CEILINGS else []
            field = Field(heat.section, heat.jobs, tokens, model_fits_cache, sides)
            for threads in heat.thread_counts:
                bar.set_description(f"Timing {heat.section}, {threads} thread{'s' * (threads > 1)}")
                fields = [field, *_ceiling_fields(heat, threads, host, effort, with_ggml)]
                advance = _advancer(bar, FULL.budget_seconds[heat.section])
                before_round = advance if model_fits_cache else partial(_evict, floor[0], threads, advance)
                races += run_races(fields, threads, effort.budget_seconds[heat.section], before_round)
                advance(1)
            del sides, field, fields  # before the next heat makes its copies
    return races


def _evict(read: Contender, threads: int, advance: Callable[[float], None], share_done: float) -> None:
    """Reads the floor's buffer, so that even a few layers come from memory, as the whole model's would."""
    advance(share_done)
    read.run(threads)


def _ceiling_fields(
    heat: Heat, threads: int, host: records.Machine, effort: Effort, with_ggml: bool
) -> Iterator[Field]:
    for format in formats_by_bytes(heat.jobs) if heat.section in _CEILINGS else ():
        jobs = [_cached_slice(heat.jobs, format, threads, host)]
        sides = _contenders(heat, jobs, 1, _CEILING_REPEATS, effort, with_ggml)
        yield Field(_CEILINGS[heat.section], jobs, 1, True, sides)


def _contenders(
    heat: Heat, jobs: Sequence[Job], tokens: int, repeats: int, effort: Effort, with_ggml: bool
) -> list[Contender]:
    sides = [our_contender(side, jobs, tokens, repeats, effort.generic_weights) for side in heat.lineups]
    if with_ggml:
        sides.append(baselines.ggml_contender(jobs, tokens, repeats))
        if heat.section == LADDER and jobs[0].matmul.format == baselines.HISTORICAL_FORMAT:
            sides.append(baselines.historical_contender(jobs, repeats))
    return sides


def _advancer(bar: "tqdm[Never]", span: float) -> Callable[[float], None]:
    start = bar.n

    def advance(share: float) -> None:
        bar.update(min(start + share * span, bar.total or 0) - bar.n)

    return advance
