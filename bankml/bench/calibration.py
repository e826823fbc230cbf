"""What this machine can resolve: races whose true outcome is known, and one benchmark in fresh processes."""

import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from bankml import reference
from bankml.bench import baselines, kernel_sets, machine
from bankml.bench.contenders import our_contender
from bankml.bench.matmuls import WHOLE_TILES, between_streamed_turns
from bankml.bench.measure import measure
from bankml.bench.options import END_TO_END, Options
from bankml.bench.races import Case, run_races
from bankml.bench.records import END_TO_END_DECODE, END_TO_END_PREFILL, FLOOR, GGML, LADDER, OURS
from bankml.bench.statistics import Ratio, paired_ratio
from bankml.bench.validity import invalid_reasons
from bankml.bench.workload import Job, first_layers, formats_by_bytes, sliced, token_workload, total_bytes
from bankml.errors import BankmlError
from bankml.gguf import ModelFile
from bankml.gguf.formats import missing_from_ggml


@dataclass(frozen=True)
class Trial:
    """One race. Each ratio is a speed over that of the shipped kernels."""

    twin: Ratio
    slowed: Ratio
    planted: float  # the share of weights that `slowed` multiplies on top of the others'
    kernels: dict[str, str]
    seconds: float
    invalid_reasons: tuple[str, ...]


@dataclass(frozen=True)
class Headline:
    """One process's speeds over llama.cpp's."""

    decode: Ratio
    prefill: Ratio
    gb_per_s: float  # memory's best read in the decode race
    invalid_reasons: tuple[str, ...]


def trials(file: ModelFile, threads: int, count: int, slowdown: float, options: Options) -> Iterator[Trial]:
    """Each is set up as `bankml.race` is, with ggml and the floor, on fresh copies of the weights."""
    host, (_, every) = machine.describe_machine(), token_workload(file)
    streamed_bytes = machine.streamed_bytes(host)
    if total_bytes(every) < streamed_bytes:
        raise BankmlError(
            f"{file.name!r} is too small to stream from memory here; "
            f"use a model with over {streamed_bytes / 1e6:.0f} MB of weights"
        )
    jobs = first_layers(every, streamed_bytes)
    formats = formats_by_bytes(jobs)
    (shipped,) = kernel_sets.resolve_sets("fast", formats, None)
    slices = sliced(jobs, 1, threads)
    longer = iter(lengthened(jobs, slowdown))
    slowed = [[next(longer) for _ in part] for part in slices]
    planted = sum(map(total_bytes, slowed)) / total_bytes(jobs) - 1
    floor, software = baselines.floor_contenders(baselines.floor_bytes(host)), machine.describe_software(None)
    for _ in range(count):
        sides = [our_contender(shipped, work, 1, 1, 2**62, threads) for work in (slices, slices, slowed)]
        if reference.available() and not missing_from_ggml(formats):
            sides.append(baselines.ggml_contender(slices, 1))
        case = Case(LADDER, jobs, 1, False, [*(replace(side, output=None) for side in sides), *floor])
        (race,) = run_races(
            [case], threads, options.pace(LADDER), between_streamed_turns(sides, floor, threads)
        )
        first, twin, slow = (entry.pass_ns for entry in race.entries[:3])
        yield Trial(
            twin=paired_ratio(first, twin),
            slowed=paired_ratio(first, slow),
            planted=planted,
            kernels=sides[0].kernels,
            seconds=race.conditions.seconds + race.conditions.discarded_seconds,
            invalid_reasons=invalid_reasons(host, software, [race]),
        )


def lengthened(jobs: Sequence[Job], share: float) -> list[Job]:
    """With more rows, in whole tiles, so that all of them together hold at most that share more bytes."""
    longer, owed = [], 0.0
    for job in jobs:
        rows, row_bytes = job.blocks.shape
        owed += share * job.matmul.nbytes
        extra = int(owed / row_bytes) // WHOLE_TILES * WHOLE_TILES
        owed -= extra * row_bytes
        longer.append(job.holding(np.resize(job.blocks, (rows + extra, row_bytes))))
    return longer


def headlines(file: ModelFile, threads: int, count: int, options: Options) -> Iterator[Headline]:
    """The end-to-end section, in one new process after another."""
    options = replace(options, sections=(END_TO_END,))
    for _ in range(count):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            yield fresh.submit(_headline, str(file.path), threads, options).result()


def _headline(path: str, threads: int, options: Options) -> Headline:
    record = measure(path, threads, "fast", options)
    races = [race for name in (END_TO_END_DECODE, END_TO_END_PREFILL) for race in record.section(name)]
    if not races or not all(race.with_role(GGML) for race in races):
        why = [
            *(each.reason for each in record.skipped),
            *record.invalid_reasons,
            "llama.cpp is not installed",
        ]
        raise BankmlError(f"there is no headline ratio to repeat: {why[0]}")
    decode, prefill = (
        paired_ratio(r.with_role(GGML)[0].pass_ns, r.with_role(OURS)[0].pass_ns) for r in races
    )
    read = max(entry.read_rate for entry in races[0].with_role(FLOOR)) / 1e9
    return Headline(decode, prefill, read, record.invalid_reasons)
