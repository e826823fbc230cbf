"""`bankml.race`: checks kernels, and times them against the ladder, ggml and the floor."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bankml import reference
from bankml.bench import baselines, gpu, heats, lineup, machine, measure
from bankml.bench.lineup import Lineup
from bankml.bench.options import Options, options_of
from bankml.bench.progress import Listener, Progress, following
from bankml.bench.records import GGML, LADDER, PREFILL, Matmul, Model, RunRecord
from bankml.bench.workload import Job, first_layers, token_workload, total_bytes
from bankml.conformance import draft as conformance
from bankml.conformance.draft import Draft, as_draft
from bankml.conformance.result import failed
from bankml.errors import BankmlError
from bankml.gguf import format_named
from bankml.lab.standings import Entrant, Standings
from bankml.matmul.catalogue import ladder as runnable_rungs
from bankml.matmul.conformance_cases import random_blocks
from bankml.matmul.threads import resolve_threads
from bankml_kernels.kernel import Kernel

MAX_KERNELS = 64
# A layer of Bonsai-1.7B: kind, rows, columns, and which of the layer's inputs it multiplies.
_LAYER = (
    ("attn_q", 2048, 2048, 0),
    ("attn_k", 1024, 2048, 0),
    ("attn_v", 1024, 2048, 0),
    ("attn_output", 2048, 2048, 1),
    ("ffn_gate", 6144, 2048, 2),
    ("ffn_up", 6144, 2048, 2),
    ("ffn_down", 2048, 6144, 3),
)
_DISTINCT_WEIGHTS = 1 << 22  # far more than a branch predictor can learn; the rest repeat them
_PREFILL_SHARE = 8  # a prompt is bound by arithmetic, so it needs only a part of the weights
_MEMORY_OVERHEAD = 1.1


def race(
    *kernels: Kernel,
    model: measure.Source | None = None,
    threads: int = 1,
    ladder: bool = True,
    quick: bool = False,
    rounds: int | None = None,
    progress: bool | Listener = True,
) -> Standings:
    """Checks each kernel, and races those that pass on weights that stream from memory.

    The weights are synthetic, or those of `model` that have the kernels' format. Without `ladder`, the only
    shipped rival is the one that bankml would choose. Prompts are timed if a kernel has a `matmul`.
    """
    options, threads = options_of(None, quick, None, None, None, rounds), resolve_threads(threads)
    with following(progress) as told:
        entrants = checked_entrants(kernels, told)
        return Standings(entrants, timed(entrants, model, threads, ladder, options, told))


def checked_entrants(
    kernels: Sequence[Kernel], told: Progress, tolerant: bool = False
) -> tuple[Entrant, ...]:
    """If `tolerant`, a kernel that does not compile fails its check, and the others go on."""
    if not 1 <= len(kernels) <= MAX_KERNELS:
        raise BankmlError(f"a race takes from 1 to {MAX_KERNELS} kernels, not {len(kernels)}")
    drafts = [as_draft(kernel) for kernel in kernels]
    if len(formats := dict.fromkeys(draft.format for draft in drafts)) > 1:
        raise BankmlError(f"kernels race on one format, and these are for {', '.join(formats)}")
    entrants: list[Entrant] = []
    for draft in drafts:
        told.stage(f"Checking {draft.name}")
        label = lineup.unused_label(draft.name, [GGML, *(entrant.label for entrant in entrants)])
        try:
            result = conformance.check(draft)
        except BankmlError as error:
            if not tolerant:
                raise
            result = failed(draft, str(error))
        assert not (result.passed and isinstance(result.kernel, Draft))  # what was checked is what is timed
        entrants.append(Entrant(label, result))
    return tuple(entrants)


def timed(
    entrants: Sequence[Entrant],
    source: measure.Source | None,
    threads: int,
    ladder: bool,
    options: Options,
    told: Progress,
) -> RunRecord | None:
    """None if no kernel passed its check."""
    ours = [Lineup(e.label, {e.kernel.format: e.kernel}) for e in entrants if e.check.passed]
    if not ours:
        return None
    gpu.device_of(ours)  # refuses two before anything is timed
    start, host, format = time.perf_counter(), machine.describe_machine(), entrants[0].kernel.format
    build = reference.build_info() if reference.available() else None
    cache_bytes = machine.last_level_bytes(host)
    streamed_bytes = machine.STREAM_FACTOR * cache_bytes
    model, every = _synthetic(format, streamed_bytes) if source is None else _of_model(source, format)
    jobs = first_layers(every, streamed_bytes, options.effort.subset_weights)

    told.stage("Checking the ladder")
    labels, rungs = {side.label for side in ours}, runnable_rungs(format)
    checks = {rung: lineup.check(rung) for rung in rungs[0 if ladder else -1 :] if rung.name not in labels}
    shipped = lineup.passing([Lineup(rung.name, {format: rung}) for rung in checks], checks)
    planned = [heats.Heat(LADDER, jobs, [*ours, *shipped], [threads])]
    if batched := [side for side in ours if side.kernels[format].matmul]:
        few = first_layers(jobs, streamed_bytes, options.effort.subset_weights // _PREFILL_SHARE)
        planned.append(heats.Heat(PREFILL, few, [*batched, *shipped[-1:]], [threads]))

    floor_bytes = max(measure.MIN_FLOOR_BYTES, 2 * streamed_bytes)
    _require_memory(floor_bytes + _MEMORY_OVERHEAD * heats.copies_bytes(planned[0], bool(build)))
    told.expect(heat.section for heat in planned)
    floor, fits_cache = baselines.floor_contenders(floor_bytes), total_bytes(every) <= cache_bytes
    races = [
        r for h in planned for r in heats.run_heat(h, floor, host, options, fits_cache, bool(build), told)
    ]
    device = gpu.measure_gpu(ours, jobs, options, told)
    return measure.record_of(start, model, host, build, options, checks.values(), races, device)


def _require_memory(needed: float) -> None:
    if needed > (available := machine.available_memory_bytes()):
        raise BankmlError(
            f"this race needs about {needed / 1e9:.1f} GB of memory, as each contender holds its own copy of "
            f"the weights, and {available / 1e9:.1f} GB is free. Race fewer kernels, or pass ladder=False"
        )


def _of_model(source: measure.Source, format: str) -> tuple[Model, list[Job]]:
    """The record holds only the matrices of this format."""
    model, jobs = token_workload(measure._opened(source, progress=True))
    if not (own := [job for job in jobs if job.matmul.format == format]):
        formats = ", ".join(dict.fromkeys(job.matmul.format for job in jobs))
        raise BankmlError(f"{model.name!r} has no {format} weights, only {formats}")
    model = replace(model, main_format=format, matmuls=tuple(job.matmul for job in own))
    return model, [replace(job, index=index) for index, job in enumerate(own)]


def _synthetic(format: str, nbytes: int) -> tuple[Model, list[Job]]:
    """Layers enough to hold `nbytes`. They share their arrays, which each contender copies."""
    layout, rng = format_named(format), np.random.default_rng(0)
    pool = random_blocks(layout, 1, _DISTINCT_WEIGHTS // layout.block_weights, rng)
    arrays = {(rows, cols): np.resize(pool, (rows, layout.row_bytes(cols))) for _, rows, cols, _ in _LAYER}
    jobs: list[Job] = []
    while total_bytes(jobs) < nbytes:
        layer = len(jobs) // len(_LAYER)
        for kind, rows, cols, source in _LAYER:
            blocks, count = arrays[rows, cols], rows * cols // layout.block_weights
            place = f"blk.{layer}.{kind}.weight", kind, layer, format
            matmul = Matmul(*place, rows, cols, blocks.nbytes, count, len(_LAYER) * layer + source)
            jobs.append(Job(len(jobs), matmul, blocks))
    sha256, matmuls = hashlib.sha256(pool.tobytes()).hexdigest(), tuple(job.matmul for job in jobs)
    return Model("synthetic layers of Bonsai-1.7B", "qwen3", True, sha256, format, matmuls, (), ()), jobs
