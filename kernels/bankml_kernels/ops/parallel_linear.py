"""Matmuls of one input, such as Q, K and V. A kernel's `plan` says which of them share its preparation."""

from bankml_kernels.matmul.kernel import GGML_ORDER
from bankml_kernels.ops.record import OpKernel


def _separate(count: int) -> list[list[int]]:
    return [[place] for place in range(count)]


def _shared(count: int) -> list[list[int]]:
    return [list(range(count))]


def sharing_groups(kernel: OpKernel, count: int) -> list[list[int]]:
    kernel.require("parallel_linear")
    assert kernel.plan is not None
    groups = [list(group) for group in kernel.plan(count)]
    if [place for group in groups for place in group] != list(range(count)):
        raise ValueError(f"the groups must hold each of 0 to {count - 1} once and in order, not {groups}")
    return groups


LADDER = (
    OpKernel("separate", "parallel_linear", order=GGML_ORDER, plan=_separate),
    OpKernel("shared", "parallel_linear", order=GGML_ORDER, plan=_shared),
)
