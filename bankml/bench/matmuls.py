"""The races that run a model's matmuls alone: decode, a short prefill, and the ladder."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from bankml.bench import baselines, machine, records
from bankml.bench.contenders import our_contender, uses_generic
from bankml.bench.guests import Guests
from bankml.bench.kernel_sets import KernelSet, uses_gpu
from bankml.bench.options import LADDER, MATMULS, Options
from bankml.bench.progress import Progress, on_threads
from bankml.bench.races import Case, run_races
from bankml.bench.records import CEILING, DECODE, LADDER_CEILING, PREFILL, Race, Section
from bankml.bench.refereeing import Between
from bankml.bench.workload import Job, first_layers, formats_by_bytes, of_format, sliced, total_bytes
from bankml.timing import Contender

PREFILL_TOKENS = 32
_CEILING_REPEATS = 32  # so that starting a pass is nothing beside it
_CEILINGS: dict[Section, Section] = {DECODE: CEILING, LADDER: LADDER_CEILING}
WHOLE_TILES = 32  # rows; a multiple of the tiles of every kernel, so that none is timed on padding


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
    limits = machine.streamed_bytes(host), effort.subset_weights
    if MATMULS in options.sections:
        yield RaceGroup(DECODE, jobs, chosen, counts)
    if MATMULS in options.sections and chosen:
        # A prompt needs the output matrix for its last token only.
        prompt_jobs = [job for job in jobs if job.matmul.kind != "output"] or jobs
        few = [n for n in counts if n in counts[effort.prefill_counts] or n == host.llama_cpp_threads]
        yield RaceGroup(PREFILL, first_layers(prompt_jobs, *limits), chosen, few)
    if rungs:
        (format,) = rungs[0].kernels
        yield RaceGroup(LADDER, first_layers(of_format(jobs, format), *limits), rungs, [1])


def _cached_slice(jobs: Sequence[Job], format: str, threads: int, host: records.Machine) -> Job:
    """Rows of the format's commonest width that half fill each thread's level 2 cache."""
    own = of_format(jobs, format)
    widths = Counter[int]()
    for job in own:
        widths[job.matmul.cols] += job.matmul.nbytes
    job = max(own, key=lambda job: (widths[job.matmul.cols], job.matmul.rows))
    rows = (host.level_2_bytes or machine.ASSUMED_LEVEL_2_BYTES) // 2 // job.blocks.shape[1]
    return job.first_rows(max(1, round(rows / WHOLE_TILES)) * WHOLE_TILES * threads)


def copies_bytes(group: RaceGroup, with_ggml: bool, guests: Guests) -> int:
    """A guest keeps the weights as they came too, to place them anew."""
    ours = [job for side in group.kernel_sets for job in group.jobs if not uses_generic(side, job)]
    return total_bytes(ours) + (with_ggml + 2 * len(guests)) * total_bytes(group.jobs)


def run_group(
    group: RaceGroup,
    floor: Sequence[Contender],
    host: records.Machine,
    options: Options,
    model_fits_cache: bool,
    with_ggml: bool,
    guests: Guests,
    progress: Progress,
) -> list[Race]:
    """Its copies of the weights are freed when it ends."""
    title = f"{group.section} matmuls" if group.section != LADDER else "the ladder"
    most_threads = max(group.thread_counts)

    def contenders(slices: Sequence[Sequence[Job]], tokens: int, repeats: int) -> list[Contender]:
        sides = [
            our_contender(side, slices, tokens, repeats, options.effort.generic_weights, most_threads)
            for side in group.kernel_sets
            # A GPU does not read from the CPU's cache, so it has no ceiling there.
            if repeats == 1 or not uses_gpu(side)
        ]
        return [*sides, baselines.ggml_contender(slices, tokens, repeats)] if with_ggml else sides

    def ceilings(threads: int) -> Iterator[Case]:
        for format in formats_by_bytes(group.jobs) if group.section in _CEILINGS else ():
            jobs = [_cached_slice(group.jobs, format, threads, host)]
            yield Case(_CEILINGS[group.section], jobs, 1, True, contenders([jobs], 1, _CEILING_REPEATS))

    def races() -> Iterator[Race]:
        progress.stage(f"Preparing {title}")
        tokens = PREFILL_TOKENS if group.section == PREFILL else 1
        slices = [group.jobs] if model_fits_cache else sliced(group.jobs, tokens, most_threads)
        sides = contenders(slices, tokens, 1)
        bounds = floor if group.section in _CEILINGS else []
        for threads in group.thread_counts:
            advance = progress.race(f"Timing {title} {on_threads(threads)}", group.section)
            between = Between() if model_fits_cache else between_streamed_turns(sides, floor, threads)
            with guests.entered(slices, tokens, threads, advance) as (others, before_round):
                case = Case(group.section, group.jobs, tokens, model_fits_cache, [*sides, *others, *bounds])
                cases = [case, *ceilings(threads)]
                pace = options.pace(group.section)
                yield from run_races(cases, threads, pace, replace(between, advance=before_round))

    return guests.surviving(group.section, races)


def between_streamed_turns(sides: Sequence[Contender], floor: Sequence[Contender], threads: int) -> Between:
    """A few layers must come from memory, as the whole model's would, so the floor's buffer is read first."""
    if min((side.bytes_read for side in sides), default=0) >= floor[0].bytes_read // 2:
        return Between()
    return Between(evict=partial(floor[0].run, threads))
