"""bankml's own matmul kernels as a contender."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, partial
from itertools import cycle, groupby
from typing import Any, NamedTuple

import numpy as np

from bankml.bench.kernel_sets import KernelSet
from bankml.bench.workload import Job, sharing_an_input, total_weights
from bankml.matmul.experts import ExpertLinear, expert_steps
from bankml.matmul.generic import GENERIC
from bankml.matmul.linear import MULTIPLY, PREPARE, Linear, Workspace, compile_steps, projection_steps
from bankml.matmul.offload import SharedKernel
from bankml.reference.ggml_types import Stack
from bankml.timing import Contender
from bankml_kernels.ops.dispatch import empty_routes, grouping_step
from bankml_kernels.runtime.bandwidth import READ_PATTERNS, read_step
from bankml_kernels.runtime.memory import aligned_zeros, huge_empty
from bankml_kernels.runtime.program import Program, Step


def gpu_shares(layers: Sequence[Linear]) -> tuple[float, ...]:
    shared = any(isinstance(layer.kernel, SharedKernel) for layer in layers)
    return tuple(round(layer.gpu_share, 4) for layer in layers) if shared else ()


def activations(job: Job, tokens: int) -> np.ndarray:
    """float32 (tokens, cols), the same for every contender."""
    x = aligned_zeros((tokens, job.matmul.cols), np.float32)
    return np.random.default_rng(job.matmul.input).standard_normal(dtype=np.float32, out=x)


def inputs_of(jobs: Sequence[Job], tokens: int) -> list[np.ndarray]:
    """One for each job. Those that share an input get the same array."""
    return [x for group in sharing_an_input(jobs) for x in [activations(group[0], tokens)] * len(group)]


def names_by_kind(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """From (format or op, kernel) pairs, every kernel that runs each."""
    names: dict[str, list[str]] = {}
    for kind, name in dict.fromkeys(pairs):
        names.setdefault(kind, []).append(name)
    return {kind: " and ".join(each) for kind, each in names.items()}


def uses_generic(kernel_set: KernelSet, job: Job) -> bool:
    return kernel_set.kernel_for(job.matmul).name == GENERIC


def our_contender(
    kernel_set: KernelSet,
    slices: Sequence[Sequence[Job]],
    tokens: int,
    repeats: int,
    generic_weights: int,
    threads: int = 1,
) -> Contender:
    """A Program for each slice, in which matmuls that share an input share its preparation.

    `threads` is what a split kernel measures its shares against.
    """
    jobs = [job for part in slices for job in part]
    timed = _sampled(kernel_set, jobs, generic_weights) if repeats == 1 else jobs
    repeats = 1 if any(uses_generic(kernel_set, job) for job in jobs) else repeats
    workspace: Workspace = {}
    outs: list[np.ndarray] = []
    parts: list[_Slice] = []
    for part in slices:
        groups, steps = list[list[Linear]](), list[Step]()
        for group in sharing_an_input(timed[len(outs) : len(outs) + len(part)]):
            x, layers = activations(group[0], tokens), list[Linear]()
            for stack, alike in groupby(group, lambda job: job.stack):
                own_jobs = list(alike)
                own = [_layer(job, kernel_set, threads) for job in own_jobs]
                results = [huge_empty((tokens, job.matmul.rows), np.float32) for job in own_jobs]
                build = partial(_stack_steps, stack) if stack else projection_steps
                steps += build(own * repeats, x, results * repeats, workspace)
                layers += own
                outs += results
            groups.append(layers)
        parts.append(_Slice(groups, compile_steps(steps)))
    for out in outs:
        out.fill(np.nan)
    layers = [layer for part in parts for group in part.groups for layer in group]
    rows, programs = tuple(job.matmul.rows for job in timed), cycle(part.program for part in parts)
    return Contender(
        label=kernel_set.label,
        kernels=names_by_kind((job.matmul.format, kernel_set.kernel_for(job.matmul).name) for job in jobs),
        bytes_read=repeats * sum(layer.nbytes for layer in layers),
        run=lambda threads: next(programs).run(threads),
        warm_up=wake_our_threads,
        slices=len(parts),
        repeats=repeats,
        output=lambda place: _by_token(outs[place], timed[place].stack),
        streamed=[*(layer.weights for layer in layers), *outs],
        split=lambda place, seconds: parts[place].by_matmul(seconds),
        native_seconds=np.sum if repeats > 1 else None,  # a compute ceiling leaves the launch out
        timed_rows=() if rows == tuple(job.matmul.rows for job in jobs) else rows,
        gpu_shares=gpu_shares(layers),
    )


def _layer(job: Job, kernel_set: KernelSet, threads: int) -> Linear:
    made = job.blocks, job.matmul.format, kernel_set.kernel_for(job.matmul), threads
    return ExpertLinear(*made, job.stack.experts, job.stack.experts) if job.stack else Linear(*made)


def _stack_steps(
    stack: Stack, layers: Sequence[Any], x: np.ndarray, outs: Sequence[np.ndarray], workspace: Workspace
) -> list[Step]:
    routes = empty_routes(len(x), stack.experts, stack.experts)
    routes.chosen[:] = np.arange(stack.experts)
    grouping_step(routes, stack.experts).call()
    by_slot = [out.reshape(len(routes.tokens), -1) for out in outs]
    return expert_steps(
        layers, x if stack.fans_out else x[routes.tokens], by_slot, routes, stack.fans_out, workspace
    )


def _by_token(out: np.ndarray, stack: Stack | None) -> np.ndarray:
    return out.reshape(stack.experts, len(out), -1).swapaxes(0, 1).reshape(out.shape) if stack else out


class _Slice(NamedTuple):
    groups: Sequence[Sequence[Linear]]  # those in a group share an input
    program: Program

    def by_matmul(self, seconds: np.ndarray) -> np.ndarray:
        totals: defaultdict[tuple[str, Linear], float] = defaultdict(float)
        for step, taken in zip(self.program.steps, seconds, strict=True):
            totals[step.label] += taken
        products = [totals[MULTIPLY, layer] for layers in self.groups for layer in layers]
        shares = [np.mean([totals[PREPARE, layer] for layer in layers]) for layers in self.groups]
        return np.array([products, np.repeat(shares, [len(layers) for layers in self.groups])])


def _sampled(kernel_set: KernelSet, jobs: Sequence[Job], generic_weights: int) -> Sequence[Job]:
    """The generic kernel would take minutes over a large model, so it gets the same share of each matrix."""
    slow = total_weights([job for job in jobs if uses_generic(kernel_set, job)])
    return [
        job.first_rows(-(-job.matmul.rows * generic_weights // slow))
        if uses_generic(kernel_set, job)
        else job
        for job in jobs
    ]


def wake_our_threads(threads: int) -> None:
    _busywork().run(threads)


@cache
def _busywork() -> Program:
    """Small enough to leave the cache as it was."""
    return Program([read_step(next(iter(READ_PATTERNS)), np.zeros(2**17, np.uint8))] * 100)
