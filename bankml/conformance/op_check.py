"""Is an op's kernel right? One check serves shipped kernels and users' alike."""

import sys
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from bankml.conformance.ops.calls import BoundCall, OpCall, Place
from bankml.conformance.ops.spec import NamedCall
from bankml.conformance.result import Conformance, false_order, judged, together
from bankml.errors import errors_as
from bankml.matmul.linear import compile_steps
from bankml.reference import library
from bankml_kernels import ops
from bankml_kernels.matmul.kernel import GGML_ORDER
from bankml_kernels.ops import OpKernel
from bankml_kernels.runtime.memory import aligned_zeros

SHARING = "parallel_linear"  # it computes nothing, so it has no cases but its groups
SHARING_COUNTS = 2, 3
_PLANNED_THREADS = 3


def is_shipped_op(kernel: OpKernel) -> bool:
    return any(
        (kernel.function, kernel.plan) == (rung.function, rung.plan) for rung in ops.LADDERS[kernel.op]
    )


def check_op(kernel: OpKernel, tried: Iterable[NamedCall]) -> Conformance:
    if kernel.op == SHARING:
        return Conformance(kernel, len([groups_of(kernel, n) for n in SHARING_COUNTS]), (), 0.0, 0, 0)
    return together(kernel, [_check_call(kernel, name, call) for name, call in tried])


def groups_of(kernel: OpKernel, count: int) -> list[list[int]]:
    with errors_as(f"{kernel.op} kernel {kernel.name!r}", TypeError, ValueError):
        return ops.sharing_groups(kernel, count)


def aligned(array: np.ndarray) -> np.ndarray:
    copy = aligned_zeros(array.shape, array.dtype)
    copy[...] = array
    return copy


def divided(call: OpCall, kernel: OpKernel, place: Place, whole: bool) -> BoundCall:
    """Each step in one slice, or else planned for several threads and in the small slices that they take."""
    bound = call.bind(kernel, place, 1 if whole else _PLANNED_THREADS)
    return replace(
        bound, steps=[replace(step, grain=sys.maxsize >> 16 if whole else 1) for step in bound.steps]
    )


def _check_call(kernel: OpKernel, name: str, call: OpCall) -> Conformance:
    runs, same_bits = [_run(divided(call, kernel, aligned, whole)) for whole in (True, False)], None
    verdicts = [call.judge(outputs) for outputs, _ in runs]
    whole, sliced = ([*changed, *own.problems] for (_, changed), own in zip(runs, verdicts, strict=True))
    problems = whole or [f"when threads divide it, {problem}" for problem in sliced]
    if library.available() and (graph := call.ggml_graph()):
        same_bits = runs[0][0][0].view(np.uint32) == graph.evaluate().view(np.uint32)
    # A shipped rung has the order of one of ggml's builds, which need not be this CPU's. The gate holds it.
    if kernel.order == GGML_ORDER and not is_shipped_op(kernel):
        problems += false_order(same_bits)
    return judged(kernel, name, problems, np.array([own.worst_share for own in verdicts]), same_bits)


def _run(bound: BoundCall) -> tuple[tuple[np.ndarray, ...], list[str]]:
    before = {name: array.tobytes() for name, array in bound.read_only.items()}
    with np.errstate(all="ignore"):  # for a kernel in NumPy
        compile_steps(bound.steps).run(1)
    changed = [name for name, array in bound.read_only.items() if array.tobytes() != before[name]]
    return bound.outputs, [f"changed {name}, which the model goes on to use" for name in changed]
