"""A user's kernel runs first in a child process, with bounds checks, on arrays between unreadable pages."""

import ctypes
import mmap
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numba.extending import is_jitted

from bankml.conformance import bounds
from bankml.conformance.check import narrowest_row, shaped_case
from bankml.conformance.child import Child, in_child
from bankml.conformance.op_check import SHARING, SHARING_COUNTS, divided, groups_of
from bankml.conformance.ops.spec import NamedCall
from bankml.conformance.origins import is_shipped
from bankml.conformance.result import kind_of
from bankml.conformance.snapshot import Copier
from bankml.matmul.conformance_cases import Case, cases
from bankml.matmul.linear import Linear, compile_steps, multiply_step
from bankml_kernels.matmul.kernel import Kernel
from bankml_kernels.ops import OpKernel
from bankml_kernels.runtime.memory import frozen

_FENCE_BYTES = 16 << 20  # of address space only, so that a stride's worth of overshoot still lands in it
_VOCABULARY_ROWS, _PROMPT_TOKENS = 1 << 18, 513
_PRODUCTS_IN_TIME = 1e8  # a larger call of an op gets longer before it is taken to hang
_PROT_NONE = 0
_libc = ctypes.CDLL(None)


def usual_cases(kernel: Kernel) -> list[Case]:
    """The conformance check's, and more rows and tokens than a model has. They are made before the fork."""
    narrowest = narrowest_row(kernel)
    shapes = [(_VOCABULARY_ROWS, narrowest, 1), (kernel.tile_rows + 1, narrowest, _PROMPT_TOKENS)]
    return [*cases(kernel.format, kernel.tile_rows), *(shaped_case(kernel, *shape) for shape in shapes)]


def guard(kernel: Kernel | OpKernel, tried: Iterable[Any]) -> None:
    """Raises KernelFaultError if it leaves its arrays, crashes or hangs. Its answers are not looked at."""
    work: Any = _try_calls if isinstance(kernel, OpKernel) else _try_cases
    in_child(f"{kind_of(kernel)} kernel {kernel.name!r}", partial(work, kernel, tried))


def _with_checks(copier: Copier, function: Any) -> Any:
    """Python checks its own indices. For bankml's own kernels, the guard pages are enough."""
    return copier.copy(function) if is_jitted(function) and not is_shipped(function) else function


def _try_calls(kernel: OpKernel, tried: Iterable[NamedCall], child: Child) -> None:
    bounds.install(child.fault)
    copier = Copier(checked=True, shipped_too=True)
    for count in SHARING_COUNTS if kernel.op == SHARING else ():
        with child.time_limit():
            groups_of(kernel, count)
    for name, call in tried:
        for at_end in True, False:
            child.stage(f"planning {name}")
            with child.time_limit():
                steps = divided(call, kernel, partial(_fenced, at_end=at_end), whole=at_end).steps
            child.stage("compiling")
            program = compile_steps([replace(s, function=_with_checks(copier, s.function)) for s in steps])
            child.stage(name)
            with child.time_limit(max(1, call.products / _PRODUCTS_IN_TIME)), np.errstate(all="ignore"):
                program.run(1)


def _try_cases(kernel: Kernel, tried: Iterable[Case], child: Child) -> None:
    bounds.install(child.fault)
    throughout, own_code = Copier(checked=True, shipped_too=True), Copier(checked=True)
    checked = replace(
        kernel,
        matvec=_with_checks(throughout, kernel.matvec),
        matmul=_with_checks(throughout, kernel.matmul),
        pack=own_code.copy(kernel.pack),
        activations=replace(kernel.activations, prepare=own_code.copy(kernel.activations.prepare)),
    )
    for case in tried:
        for at_end in True, False:
            _try_case(checked, case, at_end, child)


def _try_case(kernel: Kernel, case: Case, at_end: bool, child: Child) -> None:
    child.stage(f"packing {case.name}")
    blocks = frozen(_fenced(case.blocks, at_end))  # as a model's are
    with child.time_limit():
        layer = Linear(blocks, kernel.format, kernel, 1)
    layer.weights = frozen(_fenced(layer.weights, at_end))
    prepared = kernel.activations.allocate(*case.x.shape)
    prepared = prepared._make(_fenced(array, at_end) for array in prepared)
    out = _fenced(np.zeros((len(case.x), layer.padded_rows), np.float32), at_end)
    # Once whole, and once in the shrinking slices that threads take.
    multiply = replace(multiply_step(layer, prepared, out), grain=len(layer.weights) if at_end else 1)
    child.stage("compiling")
    program = compile_steps([kernel.activations.step(_fenced(case.x, at_end), prepared), multiply])
    child.stage(case.name)
    with child.time_limit():
        program.run(1)


def _fenced(array: np.ndarray, at_end: bool) -> np.ndarray:
    """A copy that ends, or starts, at a page which cannot be touched."""
    room = array.nbytes + -array.nbytes % mmap.PAGESIZE
    memory = mmap.mmap(-1, room + 2 * _FENCE_BYTES, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE)
    start = np.frombuffer(memory, np.uint8).ctypes.data
    for fence in start, start + _FENCE_BYTES + room:
        if _libc.mprotect(ctypes.c_void_p(fence), ctypes.c_size_t(_FENCE_BYTES), _PROT_NONE):
            raise MemoryError("cannot protect a guard page")
    copy = np.ndarray(array.shape, array.dtype, memory, _FENCE_BYTES + at_end * (room - array.nbytes))
    copy[...] = array
    return copy
