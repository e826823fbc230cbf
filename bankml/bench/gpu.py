"""A run's GPU: how fast it reads its own memory, and how near to that its shaders come."""

from collections.abc import Iterable, Sequence
from functools import partial

from bankml.bench.contenders import activations
from bankml.bench.kernel_sets import KernelSet, distinct_kernels
from bankml.bench.options import Options
from bankml.bench.progress import Progress
from bankml.bench.records import Gpu, GpuStream
from bankml.bench.workload import Job, first_layers, of_format, total_bytes
from bankml.errors import BankmlError
from bankml.gpu import layout, rungs
from bankml.gpu.connection import Connection, Matrix
from bankml.gpu.device import Device, can_offer, candidates
from bankml.gpu.shaders import shader_sha256
from bankml.matmul.linear import compile_steps
from bankml.timing import Contender, Pace, interleave
from bankml_kernels.activations import Biased
from bankml_kernels.matmul.kernel import GGML_ORDER

STREAMED_BYTES = 512 << 20  # several times the largest cache of a GPU
_SOFTWARE_BYTES = 4 << 20  # its figures mean nothing, so they need not take minutes
_BUDGET_SECONDS = 4


def device_of(kernel_sets: Sequence[KernelSet]) -> Device | None:
    devices = {kernel.device for kernel in _on_gpus(distinct_kernels(kernel_sets))}
    if len(devices) > 1:
        raise BankmlError(f"a run measures one GPU, and these kernels use {len(devices)}; race them apart")
    return next(iter(devices), None)


def ladder_sets(format: str, chosen: Sequence[KernelSet]) -> list[KernelSet]:
    """On the device that the contenders use, or else on the best real GPU."""
    if format not in layout.FORMATS or not can_offer():
        return []
    device = device_of(chosen) or next(iter(candidates(software=False)), None)
    return [KernelSet(rung.name, {format: rung}) for rung in rungs.rungs_on(device, format)] if device else []


def measure_gpu(
    kernel_sets: Sequence[KernelSet], jobs: Sequence[Job], options: Options, told: Progress
) -> Gpu | None:
    """Read patterns and shaders take turns. A shader has every row here, whatever its share in the races."""
    if (device := device_of(kernel_sets)) is None:
        return None
    told.stage(f"Timing {device.name}")
    nbytes = _SOFTWARE_BYTES if device.software else STREAMED_BYTES
    connection = device._connection()
    reads = connection.read_patterns(nbytes)
    passes = [partial(connection.run, [job]) for job in reads.values()]
    shaders = {(k.format, k.order == GGML_ORDER): None for k in _on_gpus(distinct_kernels(kernel_sets))}
    streamed = {f: first_layers(of_format(jobs, f), nbytes) for f, _ in shaders}
    for format, exact in shaders:
        passes += _passes(device._self_tested(layout.FORMATS[format], exact), streamed[format], exact)
    pace = Pace(0 if options.quick else _BUDGET_SECONDS, rounds=options.rounds)
    timed = interleave([_contender(device, run) for run in passes], 1, pace)
    samples = (tuple(sample.ns for sample in own) for own in timed)
    read_ns = {pattern: next(samples) for pattern in reads}
    streams = tuple(
        GpuStream(f, "exact" if exact else "fast", len(streamed[f]), total_bytes(streamed[f]), *both)
        for (f, exact), both in zip(shaders, zip(samples, samples, strict=True), strict=True)
    )
    identity = device.name, device.driver, device.kind, device.software, device.fused_fma
    return Gpu(*identity, shader_sha256(), nbytes, read_ns, streams)


def _contender(device: Device, run: partial[None]) -> Contender:
    return Contender(device.name, lambda threads: run())


def _on_gpus(kernels: Iterable[object]) -> list[rungs.GpuKernel]:
    return [kernel for kernel in kernels if isinstance(kernel, rungs.GpuKernel)]


def _passes(connection: Connection, jobs: Sequence[Job], exact: bool) -> list[partial[None]]:
    """All the matrices in one launch, and then a round trip for each, as a model needs."""
    matrices = [Matrix(connection, job.blocks, layout.FORMATS[job.matmul.format], exact) for job in jobs]
    inputs = [layout.ACTIVATIONS.allocate(1, job.matmul.cols) for job in jobs]
    steps = [layout.ACTIVATIONS.step(activations(job, 1), x) for job, x in zip(jobs, inputs, strict=True)]
    compile_steps(steps).run(1)
    return [partial(connection.run, matrices), partial(_one_by_one, matrices, inputs)]


def _one_by_one(matrices: Sequence[Matrix], inputs: Sequence[Biased]) -> None:
    for matrix, x in zip(matrices, inputs, strict=True):
        matrix.multiply(x).result()
