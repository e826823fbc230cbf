"""The races that run a model's matmuls alone: decode, a short prefill, and the ladder."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from bankml.bench import baselines, machine, records
from bankml.bench.contenders import our_contender, uses_generic
from bankml.bench.kernel_sets import KernelSet, uses_gpu
from bankml.bench.options import LADDER, MATMULS, Effort, Options
from bankml.bench.progress import Progress, on_threads
from bankml.bench.races import Case, run_races
from bankml.bench.records import CEILING, DECODE, LADDER_CEILING, PREFILL, Race, Section
from bankml.bench.workload import Job, first_layers, formats_by_bytes, total_bytes
from bankml.timing import ROUND_COUNTS, Contender

PREFILL_TOKENS = 32
_CEILING_REPEATS = 32  # so that starting a pass is nothing beside it
_CEILINGS: dict[Section, Section] = {DECODE: CEILING, LADDER: LADDER_CEILING}
_WHOLE_TILES = 32  # rows; a multiple of the tiles of every kernel, so that none is timed on padding
_ROUND_COUNTS = ROUND_COUNTS[:3]  # every matmul's samples are stored, and more would bloat run.json


@dataclass(frozen=True)
class RaceGroup:
    """Races that share their contenders, and so their copies of the weights."""

    section: Section
    jobs: Sequence[Job]
    kernel_sets: Sequence[KernelSet]
    thread_counts: Sequence[int]


def plan(
    jobs: Sequence[Job],
    chosen: Sequence[KernelSet],
    rungs: Sequence[KernelSet],
    counts: Sequence[int],
    host: records.Machine,
    options: Options,
) -> Iterator[RaceGroup]:
    effort = options.effort
    limits = machine.STREAM_FACTOR * machine.last_level_bytes(host), effort.subset_weights
    if MATMULS in options.sections:
        yield RaceGroup(DECODE, jobs, chosen, counts)
    if MATMULS in options.sections and chosen:
        # A prompt needs the output matrix for its last token only.
        prompt_jobs = [job for job in jobs if job.matmul.kind != "output"] or jobs
        few = [n for n in counts if n in counts[effort.prefill_counts] or n == host.llama_cpp_threads]
        yield RaceGroup(PREFILL, first_layers(prompt_jobs, *limits), chosen, few)
    if rungs:
        (format,) = rungs[0].kernels
        own = [job for job in jobs if job.matmul.format == format]
        yield RaceGroup(LADDER, first_layers(own, *limits), rungs, [1])


def _cached_slice(jobs: Sequence[Job], format: str, threads: int, host: records.Machine) -> Job:
    """Rows of the format's commonest width that half fill each thread's level 2 cache."""
    own = [job for job in jobs if job.matmul.format == format]
    widths = Counter[int]()
    for job in own:
        widths[job.matmul.cols] += job.matmul.nbytes
    job = max(own, key=lambda job: (widths[job.matmul.cols], job.matmul.rows))
    rows = (host.level_2_bytes or machine.ASSUMED_LEVEL_2_BYTES) // 2 // job.blocks.shape[1]
    return job.first_rows(max(1, round(rows / _WHOLE_TILES)) * _WHOLE_TILES * threads)


def copies_bytes(group: RaceGroup, with_ggml: bool) -> int:
    ours = [job for side in group.kernel_sets for job in group.jobs if not uses_generic(side, job)]
    return total_bytes(ours) + with_ggml * total_bytes(group.jobs)


def run_group(
    group: RaceGroup,
    floor: Sequence[Contender],
    host: records.Machine,
    options: Options,
    model_fits_cache: bool,
    with_ggml: bool,
    progress: Progress,
) -> Iterator[Race]:
    """Its copies of the weights are freed when it ends."""
    title, effort = f"{group.section} matmuls" if group.section != LADDER else "the ladder", options.effort
    progress.stage(f"Preparing {title}")
    tokens = PREFILL_TOKENS if group.section == PREFILL else 1
    sides = _contenders(group, group.jobs, tokens, 1, effort, with_ggml)
    sides += floor if group.section in _CEILINGS else []
    case = Case(group.section, group.jobs, tokens, model_fits_cache, sides)
    counts = options.round_counts(_ROUND_COUNTS)
    for threads in group.thread_counts:
        advance = progress.race(f"Timing {title} {on_threads(threads)}", group.section)
        cases = [case, *_ceiling_cases(group, threads, host, effort, with_ggml)]
        before_round = advance if model_fits_cache else partial(_evict, floor[0], threads, advance)
        yield from run_races(cases, threads, effort.budget_seconds[group.section], counts, before_round)


def _evict(read: Contender, threads: int, advance: Callable[[float], None], share_done: float) -> None:
    """Reads the floor's buffer, so that even a few layers come from memory, as the whole model's would."""
    advance(share_done)
    read.run(threads)


def _ceiling_cases(
    group: RaceGroup, threads: int, host: records.Machine, effort: Effort, with_ggml: bool
) -> Iterator[Case]:
    for format in formats_by_bytes(group.jobs) if group.section in _CEILINGS else ():
        jobs = [_cached_slice(group.jobs, format, threads, host)]
        sides = _contenders(group, jobs, 1, _CEILING_REPEATS, effort, with_ggml)
        yield Case(_CEILINGS[group.section], jobs, 1, True, sides)


def _contenders(
    group: RaceGroup, jobs: Sequence[Job], tokens: int, repeats: int, effort: Effort, with_ggml: bool
) -> list[Contender]:
    # A GPU does not read from the CPU's cache, so it has no ceiling there.
    kernel_sets = [side for side in group.kernel_sets if repeats == 1 or not uses_gpu(side)]
    threads = max(group.thread_counts)
    sides = [
        our_contender(side, jobs, tokens, repeats, effort.generic_weights, threads) for side in kernel_sets
    ]
    if with_ggml:
        sides.append(baselines.ggml_contender(jobs, tokens, repeats))
    return sides
