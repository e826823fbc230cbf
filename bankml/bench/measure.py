"""A whole benchmark: plan it, check the kernels, run each race, and return the record."""

import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from bankml import reference
from bankml.bench import baselines, gpu, kernel_sets, machine, matmuls, records, whole
from bankml.bench.blame import blamed
from bankml.bench.contenders import uses_generic
from bankml.bench.guests import BuildChoice, Guests, named_folders
from bankml.bench.kernel_sets import KernelChoice, KernelSet
from bankml.bench.options import END_TO_END, LADDER, MATMULS, NEED_THE_ENGINE, Options, lengths_of, listed
from bankml.bench.peers import PeerSpec, peers_of
from bankml.bench.progress import Listener, Progress, following
from bankml.bench.records import GGML, KernelCheck, Race, RunRecord, Skipped
from bankml.bench.validity import failure_of, invalid_reasons
from bankml.bench.whole_contenders import LLAMA_CPP
from bankml.bench.whole_run import run_whole_model
from bankml.bench.workload import Job, formats_by_bytes, token_workload, total_bytes, total_weights
from bankml.conformance.draft import AnyKernel
from bankml.conformance.result import kind_of
from bankml.engine import Engine
from bankml.engine.engine import MAX_CONTEXT
from bankml.errors import BankmlError
from bankml.gguf import ModelFile, open_model
from bankml.gguf.formats import missing_from_ggml
from bankml.hub.sources import resolve_source
from bankml.matmul.threads import Threads, resolve_threads
from bankml.model.decoder import read_decoder
from bankml.model.plan import Plan
from bankml.reference.library import BuildInfo

Source = str | os.PathLike[str] | Engine
MAX_GENERIC_WEIGHTS = 2**26  # in a whole model; the generic kernel takes about a second a token for these
_OVERHEAD = 1.1  # repacked weights are padded, and outputs and packing need room too
_TO_SAVE_MEMORY = (
    'Free some, use a smaller model or format, race fewer kernels (kernels="fast"), '
    f"or leave out the {MATMULS} section"
)


def measure(
    source: Source,
    threads: int | Sequence[int] | None,
    kernels: KernelChoice | Sequence[KernelChoice] | None,
    options: Options,
    peers: PeerSpec | Sequence[PeerSpec] = (),
    progress: bool | Listener = False,
    labels: Sequence[str] = (),
    ggml: BuildChoice = None,
) -> RunRecord:
    """`bankml.benchmark` explains the arguments. `labels` name the contenders, in place of their kernels."""
    engine = source if isinstance(source, Engine) else None
    kv = options.kv or (engine.kv if engine else "F16")
    engine = engine.with_kv(kv) if engine and engine.kv != kv else engine
    counts = [engine.threads] if engine and threads is None else thread_counts(threads)
    if peers_of(peers, ()) and END_TO_END not in options.sections:
        raise BankmlError(f"peers race in the {END_TO_END} section, which `only` leaves out")
    guests = Guests(named_folders(ggml))
    if guests and not {MATMULS, LADDER} & set(options.sections):
        raise BankmlError(f"builds of ggml race in {MATMULS} and {LADDER}, which `only` leaves out")
    kernel_sets.files_in(kernels)  # a slip should not wait for a download
    build = reference.build_info() if reference.available() else None
    file = file_of(source, progress is True)
    start, host = time.perf_counter(), machine.describe_machine()
    model, jobs = token_workload(file)
    model, options = replace(model, kv=kv), replace(options, kv=kv)
    unreadable = missing_from_ggml(tensor.format for tensor in file.tensors.values())
    with_ggml = bool(build) and not unreadable
    chosen = _kernel_sets(kernels, jobs, file, engine, kv)
    if labels:
        chosen = [replace(side, label=label) for side, label in zip(chosen, labels, strict=True)]
    rungs = kernel_sets.ladder_sets(formats_by_bytes(jobs)) if LADDER in options.sections else []
    gpu.device_of(chosen)  # refuses two before anything is timed
    rungs += gpu.ladder_sets(next(iter(rungs[0].kernels)), chosen) if rungs else []
    rungs = [_labelled_apart(rung, chosen) for rung in rungs]
    cache_bytes = machine.last_level_bytes(host)
    floor_bytes = baselines.floor_bytes(host)
    pairs = _whole_model_threads(counts, threads is not None, engine)
    swept = pairs[-1:]
    # Efficiency cores hold llama.cpp back, so a race on all cores alone would flatter us.
    if with_ggml and threads is None and (theirs := host.llama_cpp_threads):
        counts = sorted({*counts, min(theirs, counts[-1])})
        if theirs < min(pairs[0].decode, pairs[0].prefill):
            pairs = swept = [Threads(theirs, theirs), *pairs]
    config, skipped = _config(file, jobs, chosen, engine, pairs, swept, options, cache_bytes)
    for side in chosen:
        if config:
            kernel_sets.meet_the_model(side, config.decoder)
        elif side.own_op:
            why = skipped[0].reason if skipped else f"`only` leaves out {', '.join(NEED_THE_ENGINE)}"
            raise BankmlError(
                f"{side.label} is for {side.own_op.op}, which runs only in the whole model: {why}"
            )
    if unreadable:
        skipped.append(Skipped(f"ggml and {LLAMA_CPP}", unreadable))
    if LADDER in options.sections and not rungs:
        skipped.append(Skipped(LADDER, "none of the model's formats has a tuned kernel"))

    def needed_bytes(sides: Sequence[KernelSet]) -> float:
        planned = matmuls.plan(jobs, sides, rungs, counts, host, options)
        copies = [matmuls.copies_bytes(group, with_ggml, guests) for group in planned]
        copies += [whole.copies_bytes(config, sides, with_ggml)] if config else []
        return floor_bytes + _OVERHEAD * max(copies, default=0)

    is_crowded = kernels is None and needed_bytes(chosen) > machine.available_memory_bytes()
    fitting = chosen[:1] if is_crowded else chosen
    machine.require_memory(needed_bytes(fitting), "benchmark", _TO_SAVE_MEMORY)
    skipped += [
        Skipped(side.label, "its copy of the weights does not fit") for side in chosen[len(fitting) :]
    ]
    races, plans = list[Race](), dict[str, Plan]()
    with following(progress) as told:
        entered = [*fitting, *rungs]
        checks = _checked(entered, model, told)
        chosen, rungs = kernel_sets.passing(fitting, checks), kernel_sets.passing(rungs, checks)
        taken = [GGML, LLAMA_CPP, *(side.label for side in entered)]
        guests.check(jobs, (1, matmuls.PREFILL_TOKENS), counts[-1], taken, told)
        planned = list(matmuls.plan(jobs, chosen, rungs, counts, host, options))
        matmul_races = [group.section for group in planned for _ in group.thread_counts]
        told.expect([*(config.sections if config and chosen else ()), *matmul_races])
        floor = baselines.floor_contenders(floor_bytes)
        if config and chosen:
            rivals = peers_of(peers, [LLAMA_CPP, *(side.label for side in chosen)], kv)
            shared = whole.WholeRaces(config, floor, rivals, told)
            races, plans = run_whole_model(shared, chosen, with_ggml)
            skipped += shared.skipped
        for group in planned:
            races += matmuls.run_group(
                group, floor, host, options, total_bytes(jobs) <= cache_bytes, with_ggml, guests, told
            )
        if not races:
            failed = [failure_of(check) for check in checks.values() if not check.passed]
            raise BankmlError(f"nothing was measured: {'; '.join(failed + [s.reason for s in skipped])}")
        device = gpu.measure_gpu([*chosen, *rungs], jobs, options, told)
    record = record_of(
        start, model, host, build, options, blamed(checks, entered, races, model), races, device
    )
    return guests.added_to(replace(record, skipped=tuple(skipped), plans=plans))


def record_of(
    start: float,
    model: records.Model,
    host: records.Machine,
    build: BuildInfo | None,
    options: Options,
    checks: Iterable[KernelCheck],
    races: Sequence[Race],
    device: records.Gpu | None,
) -> RunRecord:
    """`start` is when the run began, by `time.perf_counter`."""
    software = machine.describe_software(build)
    reasons = invalid_reasons(host, software, races, device)
    return RunRecord(
        version=records.RUN_VERSION,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        quick=options.quick,
        seconds=time.perf_counter() - start,
        invalid_reasons=(*(build.invalid_reasons if build else ()), *reasons),
        model=model,
        machine=host,
        software=software,
        checks=tuple(checks),
        races=tuple(races),
        gpu=device,
    )


def thread_counts(threads: int | Sequence[int] | None) -> list[int]:
    """By default 1, the default count, and half of it once that says something new."""
    if threads is None:
        most = resolve_threads(None)
        return sorted({1, max(1, most // 2), most})
    return sorted({resolve_threads(count) for count in listed("threads", threads)})


def file_of(source: Source, progress: bool) -> ModelFile:
    if isinstance(source, Engine):
        return source.file
    if not isinstance(source, str | os.PathLike):
        raise BankmlError(f"a benchmark takes a model's source or an Engine, not {source!r}")
    return open_model(resolve_source(source, progress))


def _kernel_sets(
    kernels: KernelChoice | Sequence[KernelChoice] | None,
    jobs: Sequence[Job],
    file: ModelFile,
    engine: Engine | None,
    kv: str,
) -> list[KernelSet]:
    if kernels is None and kv != "F16" and not engine:
        kernels = "fast"  # no other set has attention for it
    for choice in kernels if isinstance(kernels, Sequence) else [kernels]:
        if isinstance(choice, Engine) and choice.file.sha256() != file.sha256():
            raise BankmlError(
                f"the engine of {choice.name!r} in kernels runs another file than {file.name!r}"
            )
        if isinstance(choice, Engine) and choice.kv != kv:
            raise BankmlError(
                f"an engine in kernels has a {choice.kv} KV cache, and this run's is {kv}. A run has one "
                "floor and one baseline, so give each type its own run, and `compare` them"
            )
    return kernel_sets.resolve_sets(kernels, formats_by_bytes(jobs), engine, kernel_sets.has_exact_ops(file))


def _labelled_apart(rung: KernelSet, chosen: Sequence[KernelSet]) -> KernelSet:
    """A label stands for the same code in every section, or a wrong contender would take a rung with it."""
    others = [side.label for side in chosen if not rung.kernels.items() <= side.kernels.items()]
    return replace(rung, label=kernel_sets.unused_label(rung.label, others))


def _whole_model_threads(counts: Sequence[int], asked: bool, engine: Engine | None) -> list[Threads]:
    """A prompt on few threads takes long, so those counts run only when they are asked for."""
    if engine and not asked:
        return [Threads(engine.threads, engine.prefill_threads)]
    return [Threads(count, count) for count in (counts if asked else counts[-1:])]


def _config(
    file: ModelFile,
    jobs: Sequence[Job],
    chosen: Sequence[KernelSet],
    engine: Engine | None,
    threads: Sequence[Threads],
    swept: Sequence[Threads],
    options: Options,
    cache_bytes: int,
) -> tuple[whole.Config | None, list[Skipped]]:
    """The whole-model races, or why there are none."""
    if not (asked := ", ".join(name for name in options.sections if name in NEED_THE_ENGINE)):
        return None, []
    try:
        decoder = engine.model.decoder if engine else read_decoder(file, kv=options.kv or "F16")
    except BankmlError as refusal:
        return None, [Skipped(asked, refusal.args[0])]  # the cause, without advice to run a benchmark
    slow = [job for job in jobs if any(uses_generic(side, job) for side in chosen)]
    if total_weights(slow) > MAX_GENERIC_WEIGHTS:
        formats = ", ".join(formats_by_bytes(slow))
        return None, [
            Skipped(asked, f"{formats} would run on the generic kernel, which is too slow for this")
        ]
    context = engine.context if engine else min(decoder.config.trained_context, MAX_CONTEXT)
    lengths = lengths_of(options, total_weights(jobs), context)
    return whole.Config(file, decoder, jobs, lengths, threads, options, cache_bytes, context, swept), []


def _checked(
    entered: Sequence[KernelSet], model: records.Model, progress: Progress
) -> dict[AnyKernel, KernelCheck]:
    checks = {}
    for kernel in kernel_sets.distinct_kernels(entered):
        progress.stage(f"Checking {kind_of(kernel)} {kernel.name}")
        checks[kernel] = kernel_sets.check(kernel, model.matmuls)
    return checks
