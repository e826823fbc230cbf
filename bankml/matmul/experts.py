"""A stack of experts' matrices, packed for any kernel, and the steps that multiply by the chosen ones."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numba.core.errors import NumbaError

from bankml.errors import BankmlError, errors_as
from bankml.matmul.catalogue import resolve_kernel
from bankml.matmul.linear import PREPARE, Linear, Workspace, matmul_step, matvec_step, padding, require_shape
from bankml.matmul.offload import SharedKernel
from bankml_kernels.matmul.kernel import Kernel
from bankml_kernels.ops.dispatch import Routes, gather_step
from bankml_kernels.runtime.groups import grouped_step
from bankml_kernels.runtime.memory import reused
from bankml_kernels.runtime.program import Step


class ExpertLinear(Linear):
    """`blocks` has each expert's rows in turn. A kernel sees one expert's tiles, as it would one matrix's."""

    def __init__(
        self, blocks: np.ndarray, format: str, kernel: str | Kernel, threads: int, count: int, used: int
    ) -> None:
        kernel = resolve_kernel(format, kernel)
        if isinstance(kernel, SharedKernel):
            raise BankmlError(
                f"kernel {kernel.name!r} uses the GPU, and experts run only on the CPU; "
                "add {'blk.*_exps': 'fast'} to the kernels"
            )
        self.count, self.used, self.expert_rows = count, used, len(blocks) // count
        if missing := -self.expert_rows % kernel.tile_rows:  # so that no tile has two experts
            stack = np.pad(blocks.reshape(count, self.expert_rows, -1), ((0, 0), (0, missing), (0, 0)))
            blocks = stack.reshape(-1, blocks.shape[1])
        super().__init__(blocks, format, kernel, threads)

    @property
    def nbytes(self) -> int:
        return super().nbytes // self.count * self.used


def expert_steps(
    layers: Sequence[ExpertLinear],
    x: np.ndarray,
    outs: Sequence[np.ndarray],
    routes: Routes,
    fans_out: bool,
    workspace: Workspace,
) -> list[Step]:
    """As `projection_steps`, with a row of `outs` for each slot.

    `x` has one too, unless it `fans_out`: it is then prepared once for each token, whatever its experts.
    """
    slots, steps, ready = len(routes.tokens), list[Step](), dict[Any, Any]()

    def buffer(activations: Any, rows: int, job: str) -> Any:
        return reused(workspace, (activations, job), activations.allocate, rows, x.shape[1])

    for layer, out in zip(layers, outs, strict=True):
        require_shape(layer, x, len(routes.chosen) if fans_out else slots, layer.cols)
        require_shape(layer, out, slots, layer.expert_rows)
        if (activations := layer.kernel.activations) not in ready:
            ready[activations] = own = buffer(activations, len(x), "prepared")
            steps.append(activations.step(x, own, (PREPARE, layer)))
            if fans_out and len(x) > 1:
                ready[activations] = buffer(activations, slots, "gathered")
                pairs = zip(own, ready[activations], strict=True)
                steps += [gather_step(source, routes, target, (PREPARE, layer)) for source, target in pairs]
        if (width := layer.rows // layer.count) == layer.expert_rows:
            steps.append(_multiply(layer, ready[activations], out, routes))
        else:
            padded, unpad = padding(layer, width, out, workspace)
            steps += _multiply(layer, ready[activations], padded, routes), unpad
    return steps


def _multiply(layer: ExpertLinear, prepared: Any, out: np.ndarray, routes: Routes) -> Step:
    tiles = len(layer.weights) // layer.count

    def step(form: Any, expert: int, first: int, count: int) -> Step:
        rows = slice(first, first + count)
        x = prepared if len(prepared[0]) == 1 else prepared._make(array[rows] for array in prepared)
        made: Step = form(layer, layer.weights[expert * tiles : (expert + 1) * tiles], x, out[rows])
        return made

    many = partial(step, matmul_step) if len(routes.chosen) > 1 else None
    with errors_as("a kernel does not compile", NumbaError, TypeError):
        return grouped_step(partial(step, matvec_step), many, routes.groups, layer.count, len(out))
