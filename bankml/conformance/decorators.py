"""`bankml.kernel` and `bankml.op`: a function in a cell as a kernel."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from bankml.conformance.draft import AnyKernel, MatmulDraft, OpDraft
from bankml.conformance.op_check import SHARING
from bankml.errors import BankmlError
from bankml.gguf import format_named
from bankml.matmul.catalogue import all_rungs
from bankml.matmul.generic import GENERIC
from bankml.matmul.rungs import SETS
from bankml_kernels.activations import Q8, Activations
from bankml_kernels.matmul.kernel import Kernel, keep_layout
from bankml_kernels.ops import LADDERS, OpKernel


def kernel(
    format: str,
    *,
    name: str | None = None,
    pack: Callable[[np.ndarray], np.ndarray] = keep_layout,
    tile_rows: int = 1,
    activations: Activations | None = None,
    matmul: Callable[..., None] | None = None,
    order: str = Kernel.order,
    features: Iterable[str] = (),
    matmul_tiles: int = 1,
) -> Callable[[Callable[..., None]], Kernel]:
    """Decorates `matvec(weights, x, out)`, which must fill float32 `out` with one number for each row.

    `weights` is uint8 (rows, bytes a row) as the file has them, or else some of the tiles that `pack` made
    from those, each of `tile_rows` rows. `x.q` holds the input as int8, and `x.d` the scale of each 32; for
    F32, F16 and BF16 weights, `x.values` holds floats. Helpers need no decorator.
    """
    if callable(format):
        raise BankmlError('name the format of the weights, as in @bankml.kernel("Q1_0")')
    format = format_named(format).name
    rungs = all_rungs(format)

    def decorate(matvec: Callable[..., None]) -> Kernel:
        return MatmulDraft(
            name=_own_name(name, matvec, rungs),
            format=format,
            matvec=matvec,
            matmul=matmul,
            pack=pack,
            tile_rows=tile_rows,
            activations=usual_activations(format) if activations is None else activations,
            features=_feature_set(features),
            order=order,
            matmul_tiles=matmul_tiles,
        )

    return decorate


def op(
    op: str, *, name: str | None = None, order: str = OpKernel.order, features: Iterable[str] = ()
) -> Callable[[Callable[..., Any]], OpKernel]:
    """Decorates a kernel for an op, such as norm, attention or routing, which fills its output.

    It takes what the `reference` function in the op's module takes. Helpers need no decorator. For
    parallel_linear it is a plain function, from a count of matmuls to the groups that share their input.
    """
    if not isinstance(op, str) or op.lower() not in LADDERS:
        raise BankmlError(f'name one of {", ".join(LADDERS)}, as in @bankml.op("swiglu"); not {op!r}')
    op = op.lower()

    def decorate(function: Callable[..., Any]) -> OpKernel:
        own = _own_name(name, function, LADDERS[op])
        return _op_draft(own, op, function, features=_feature_set(features), order=order)

    return decorate


@lru_cache(maxsize=64)  # so that a function is guarded once, at however many sites it runs
def bare(function: Callable[..., Any], kind: str) -> AnyKernel:
    """As if it were decorated, for the op or format of the site where it is to run."""
    if kind in LADDERS:
        return _op_draft(function.__name__, kind, function)
    return MatmulDraft(function.__name__, kind, function, activations=usual_activations(kind))


def could_make(draft: Any) -> bool:
    """Whether a decorator gives such a kernel. Otherwise it came from a hand-made record."""
    rungs = all_rungs(draft.format) if isinstance(draft, Kernel) else LADDERS[draft.op]
    return not draft.in_python and not _is_taken(draft.name, rungs)


def _op_draft(name: str, op: str, function: Callable[..., Any], **more: Any) -> OpKernel:
    return OpDraft(name, op, plan=function, **more) if op == SHARING else OpDraft(name, op, function, **more)


def usual_activations(format: str) -> Activations:
    plainest = all_rungs(format)[0]
    # The generic kernel takes floats only because it is NumPy. A real one for such blocks wants ggml's int8.
    in_blocks = plainest.name == GENERIC and format_named(format).block_weights % Q8.span == 0
    return Q8 if in_blocks else plainest.activations


def _own_name(name: str | None, function: Any, rungs: Sequence[AnyKernel]) -> str:
    name = getattr(function, "__name__", "kernel") if name is None else name
    if _is_taken(name, rungs):
        raise BankmlError(f"{name!r} is the name of one of bankml's kernels; give yours another")
    return name


def _is_taken(name: Any, rungs: Sequence[AnyKernel]) -> bool:
    return str(name).lower() in SETS or any(rung.name == name for rung in rungs)


def _feature_set(features: Iterable[str]) -> frozenset[str]:
    return frozenset([features] if isinstance(features, str) else features)
