"""A race of matmul kernels: on which weights, and against whom."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bankml import reference
from bankml.bench import baselines, gpu, kernel_sets, machine, matmuls, measure
from bankml.bench.guests import Guests
from bankml.bench.kernel_sets import KernelSet
from bankml.bench.options import Options
from bankml.bench.progress import Progress
from bankml.bench.records import GGML, LADDER, PREFILL, Matmul, Model, Skipped
from bankml.bench.validity import wrong_contenders
from bankml.bench.workload import Job, first_layers, of_format, token_workload, total_bytes
from bankml.gguf import ModelFile, format_named
from bankml.gguf.formats import missing_from_ggml
from bankml.lab.candidates import Candidate, require_memory
from bankml.lab.matmul_standings import MatmulStandings
from bankml.matmul.catalogue import ladder as runnable_rungs
from bankml.matmul.conformance_cases import random_blocks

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


def synthetic_shapes(format: str) -> list[tuple[int, int]]:
    """Rows are lengthened to whole blocks."""
    return [(rows, cols + -cols % format_named(format).block_weights) for _, rows, cols, _ in _LAYER]


def matmul_standings(
    candidates: Sequence[Candidate],
    file: ModelFile | None,
    threads: int,
    ladder: bool,
    options: Options,
    guests: Guests,
    told: Progress,
) -> MatmulStandings:
    """A kernel that turns out to be far from ggml on these weights fails, as if its check had found that."""
    ours = [KernelSet(e.label, {e.kernel.format: e.kernel}) for e in candidates if e.check.passed]
    if not ours:
        return MatmulStandings(tuple(candidates), None)
    gpu.device_of(ours)  # refuses two before anything is timed
    start, host, format = time.perf_counter(), machine.describe_machine(), candidates[0].kernel.format
    build = reference.build_info() if reference.available() else None
    unreadable = missing_from_ggml([format])
    with_ggml = bool(build) and not unreadable
    streamed_bytes = machine.streamed_bytes(host)
    model, every = _synthetic(format, streamed_bytes) if file is None else _of_model(file, format)
    jobs = first_layers(every, streamed_bytes, options.effort.subset_weights)

    told.stage("Checking the ladder")
    labels, rungs = {side.label for side in ours}, runnable_rungs(format)
    checks = {
        rung: kernel_sets.check(rung, model.matmuls)
        for rung in rungs[0 if ladder else -1 :]
        if rung.name not in labels
    }
    shipped = kernel_sets.passing([KernelSet(rung.name, {format: rung}) for rung in checks], checks)
    taken = [GGML, *(each.label for each in candidates), *(rung.name for rung in rungs)]
    guests.check(jobs, (1, matmuls.PREFILL_TOKENS), threads, taken, told)
    planned = [matmuls.RaceGroup(LADDER, jobs, [*ours, *shipped], [threads])]
    if batched := [side for side in ours if side.kernels[format].matmul]:
        few = first_layers(jobs, streamed_bytes, options.effort.subset_weights // _PREFILL_SHARE)
        planned.append(matmuls.RaceGroup(PREFILL, few, [*batched, *shipped[-1:]], [threads]))

    floor_bytes = baselines.floor_bytes(host)
    require_memory(floor_bytes + matmuls.copies_bytes(planned[0], with_ggml, guests))
    told.expect(group.section for group in planned)
    floor, fits_cache = (
        baselines.floor_contenders(floor_bytes),
        total_bytes(every) <= machine.last_level_bytes(host),
    )
    races = [
        race
        for group in planned
        for race in matmuls.run_group(group, floor, host, options, fits_cache, with_ggml, guests, told)
    ]
    device = gpu.measure_gpu(ours, jobs, options, told)
    record = measure.record_of(start, model, host, build, options, checks.values(), races, device)
    record = guests.added_to(replace(record, skipped=(Skipped("ggml", unreadable),) if unreadable else ()))
    wrong = wrong_contenders(record)
    candidates = tuple(
        each.condemned(wrong[each.label]) if each.check.passed and each.label in wrong else each
        for each in candidates
    )
    return MatmulStandings(candidates, record if any(each.check.passed for each in candidates) else None)


def _of_model(file: ModelFile, format: str) -> tuple[Model, list[Job]]:
    """The record holds only the matrices of this format."""
    model, jobs = token_workload(file)
    own = of_format(jobs, format)
    model = replace(model, main_format=format, mixture=None, matmuls=tuple(job.matmul for job in own))
    return model, [replace(job, index=index) for index, job in enumerate(own)]


def _synthetic(format: str, nbytes: int) -> tuple[Model, list[Job]]:
    """Layers enough to hold `nbytes`. They share their arrays, which each contender copies."""
    layout, rng = format_named(format), np.random.default_rng(0)
    pool = random_blocks(layout, 1, _DISTINCT_WEIGHTS // layout.block_weights, rng)
    shapes = synthetic_shapes(format)
    arrays = {(rows, cols): np.resize(pool, (rows, layout.row_bytes(cols))) for rows, cols in shapes}
    jobs: list[Job] = []
    while total_bytes(jobs) < nbytes:
        layer = len(jobs) // len(_LAYER)
        for (kind, _, _, source), (rows, cols) in zip(_LAYER, shapes, strict=True):
            blocks, count = arrays[rows, cols], rows * cols // layout.block_weights
            place = f"blk.{layer}.{kind}.weight", kind, layer, format
            matmul = Matmul(*place, rows, cols, blocks.nbytes, count, len(_LAYER) * layer + source)
            jobs.append(Job(len(jobs), matmul, blocks))
    sha256, every = hashlib.sha256(pool.tobytes()).hexdigest(), tuple(job.matmul for job in jobs)
    return Model("synthetic layers of Bonsai-1.7B", "qwen3", True, sha256, format, every, (), ()), jobs
