"""One small call of a matmul's or an op's kernel, with how often each of its instructions runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numba.extending import is_jitted

from bankml.conformance.check import shaped_case
from bankml.conformance.child import Child, in_child
from bankml.conformance.draft import Version
from bankml.conformance.op_check import SHARING, aligned, divided
from bankml.conformance.ops import SPECS
from bankml.conformance.ops.calls import OpCall
from bankml.errors import BankmlError
from bankml.gguf import format_named
from bankml.lab.counting import Line, counted_lines
from bankml.lab.op_racing import DEFAULT_DEPTH, raced_shapes
from bankml.matmul.linear import Linear, compile_steps, multiply_step
from bankml.matmul.rungs import pick_rung
from bankml_kernels.matmul.kernel import Kernel
from bankml_kernels.ops import OpKernel
from bankml_kernels.ops.cache import TILE, append
from bankml_kernels.runtime.memory import aligned_zeros
from bankml_kernels.runtime.program import Step

# Tiles and columns, the largest first. Kernels take several tiles side by side.
_MATMUL_SHAPES = (16, 4096), (16, 2048), (8, 2048), (8, 1024), (8, 512), (4, 512)
_DEPTHS = DEFAULT_DEPTH, DEFAULT_DEPTH // 2, DEFAULT_DEPTH // 4


@dataclass(frozen=True)
class CountedCall:
    kernel: Kernel | OpKernel
    steps: Sequence[Step]  # of which `append` is not counted
    lines: tuple[Line, ...]
    blocks: int
    nbytes: int  # of a matmul's arrays, or of an op's inputs


def counted_call(kernel: Kernel | OpKernel, tokens: int, most_bytes: int | None = None) -> CountedCall:
    """With `most_bytes`, the inputs shrink to fit them, as far as they can without running other loops."""
    return (
        _of_op(kernel, tokens, most_bytes)
        if isinstance(kernel, OpKernel)
        else _of_matmul(kernel, tokens, most_bytes)
    )


def _of_op(kernel: OpKernel, tokens: int, most_bytes: int | None) -> CountedCall:
    if kernel.op == SHARING:
        raise BankmlError(f"a {SHARING} kernel computes nothing, so it has no assembly")
    kernel, (shape,) = pick_rung(kernel.op, (), kernel), raced_shapes(kernel.op)
    spec, sizes = SPECS[kernel.op], [(tokens, DEFAULT_DEPTH)]
    shape = spec.smallest(shape) if most_bytes else shape
    if most_bytes and spec.has_depth:
        # In whole tiles, as a nearly empty one would weigh more here than at the usual depth.
        sizes = [(tokens, depth - tokens % TILE) for depth in _DEPTHS]
    elif most_bytes:
        sizes += [(fewer, DEFAULT_DEPTH) for fewer in (32, 8, 2) if fewer < tokens]
    if isinstance(kernel, Version):
        kernel.trials.meet([shape])
    for size in sizes:
        call = spec.call(shape, *size)
        if not most_bytes or call.nbytes <= most_bytes:
            break
    steps = divided(call, kernel, aligned, whole=True).steps
    if not all(is_jitted(step.function) for step in steps):
        raise BankmlError(f"kernel {kernel.name!r} runs in Python, so it has no assembly of its own")
    lines = in_child(f"the counting copy of {kernel.name!r}", partial(_count_op, kernel, call))
    return CountedCall(kernel, steps, tuple(lines), call.units, call.nbytes)


def _count_op(kernel: OpKernel, call: OpCall, child: Child) -> list[Line]:
    child.stage("counting")
    plain, bound = (divided(call, kernel, aligned, whole=True) for _ in range(2))
    compile_steps(plain.steps).run(1)
    lines: list[Line] = []
    for number, step in enumerate(bound.steps):
        if step.function is append:
            step.call()
        else:  # each function numbers its loops afresh
            lines += (
                replace(line, loop=line.loop and f"{number} {line.loop}") for line in counted_lines(step)
            )
    _require_same(plain.outputs[0].tobytes(), bound.outputs[0])
    return lines


def _of_matmul(kernel: Kernel, tokens: int, most_bytes: int | None) -> CountedCall:
    format = format_named(kernel.format)
    for tiles, cols in _MATMUL_SHAPES:
        rows = tiles * kernel.tile_rows
        nbytes = rows * cols // format.block_weights * format.block_bytes + tokens * (cols + 4 * rows)
        if not most_bytes or nbytes <= most_bytes:
            break
    case = shaped_case(kernel, rows, cols, tokens)
    layer = Linear(case.blocks, kernel.format, kernel, 1)
    if not is_jitted(layer.kernel.matvec):
        raise BankmlError(f"kernel {kernel.name!r} runs in NumPy, so it has no assembly of its own")
    prepared = layer.kernel.activations.allocate(tokens, cols)
    compile_steps([layer.kernel.activations.step(case.x, prepared)]).run(1)
    out = aligned_zeros((tokens, layer.padded_rows), np.float32)
    step = replace(multiply_step(layer, prepared, out), grain=tiles)
    compile_steps([step]).run(1)
    lines = in_child(f"the counting copy of {kernel.name!r}", partial(_count, step, out))
    blocks = tokens * case.blocks.size // format.block_bytes
    nbytes = layer.nbytes + out.nbytes + sum(array.nbytes for array in prepared)
    return CountedCall(layer.kernel, [step], tuple(lines), blocks, nbytes)


def _count(step: Step, out: np.ndarray, child: Child) -> list[Line]:
    child.stage("counting")
    expected, out[:] = out.tobytes(), 0
    lines = counted_lines(step)
    _require_same(expected, out)
    return lines


def _require_same(expected: bytes, out: np.ndarray) -> None:
    if out.tobytes() != expected:
        raise BankmlError("the kernel gave other numbers on a second call, so its counts would mean little")
