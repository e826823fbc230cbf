"""`bankml.kernel`: a function in a cell as a kernel, which is guarded and checked whenever it has changed."""

import logging
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from types import FunctionType
from typing import Any

import numpy as np
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import is_jitted

from bankml.conformance.check import Conformance, check_on_any_cpu
from bankml.conformance.guards import guard, shaped_case, usual_cases
from bankml.conformance.references import digest
from bankml.conformance.snapshot import Copier
from bankml.errors import BankmlError, KernelFaultError
from bankml.gguf import format_named
from bankml.matmul.catalogue import all_rungs, opt_in_rungs
from bankml.matmul.generic import GENERIC
from bankml.matmul.offload import SharedKernel
from bankml.matmul.rungs import SETS, pick_rung
from bankml.text.checks import is_integer
from bankml_kernels.activations import Q8, Activations
from bankml_kernels.kernel import Kernel, keep_layout
from bankml_kernels.memory import huge_empty

MAX_TILE_ROWS = 1024
_ARGUMENTS = 3
_building = threading.RLock()


@dataclass(frozen=True, repr=False)
class Version(Kernel):
    """What a Draft's code was at one moment. It has been through the guards, and never changes."""

    sha256: str = ""
    draft: "Draft | None" = field(default=None, compare=False)

    @cached_property
    def conformance(self) -> Conformance:
        return check_on_any_cpu(self)

    @property
    def is_outdated(self) -> bool:
        return self.draft is not None and self.draft.sha256 != self.sha256


@dataclass(frozen=True, repr=False)
class Draft(Kernel):
    """Holds the functions as the user wrote them. Whatever runs it asks for `current()` and runs that."""

    def __post_init__(self) -> None:
        _validate(self)

    @property
    def sha256(self) -> str:
        """Of its code, with the helpers and constants that it uses as they are now."""
        return digest(replace(_as(Kernel, self), name=""))

    def version(self) -> Version:
        with _building:
            latest = vars(self).get("_latest")
            if latest is None or latest.is_outdated:
                vars(self)["_latest"] = _build(self)
            return vars(self)["_latest"]

    def current(self) -> Version:
        """A wrong kernel may run, so that its effect can be studied, but never without a word."""
        version = self.version()
        if not version.conformance.passed and vars(self).get("_warned_of") is not version:
            vars(self)["_warned_of"] = version
            logging.getLogger("bankml").warning(
                "kernel %r gives wrong answers: %s", self.name, version.conformance.failures[0]
            )
        return version

    def check_under_guards(self) -> Conformance:
        try:
            return self.version().conformance
        except KernelFaultError as fault:
            return Conformance(self, 0, (fault.problem,), np.inf, 0, 0)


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
) -> Callable[[Callable[..., None]], Kernel]:
    """Decorates `matvec(weights, x, out)`, which must fill float32 `out` with one number for each row.

    `weights` is uint8 (rows, bytes a row) as the file has them, or else some of the tiles that `pack` made
    from those, each of `tile_rows` rows. `x.q` holds the input as int8, and `x.d` the scale of each 32; for
    F32, F16 and BF16 weights, `x.values` holds floats. Helpers need no decorator.
    """
    if callable(format):
        raise BankmlError('name the format of the weights, as in @bankml.kernel("Q1_0")')
    plainest = all_rungs(format_named(format).name)[0]
    # The generic kernel takes floats only because it is NumPy. A real one for such blocks wants ggml's int8.
    in_blocks = plainest.name == GENERIC and format_named(format).block_weights % Q8.span == 0
    usual = Q8 if in_blocks else plainest.activations

    def decorate(matvec: Callable[..., None]) -> Kernel:
        return Draft(
            name=getattr(matvec, "__name__", "kernel") if name is None else name,
            format=plainest.format,
            matvec=matvec,
            matmul=matmul,
            pack=pack,
            tile_rows=tile_rows,
            activations=usual if activations is None else activations,
            features=frozenset([features] if isinstance(features, str) else features),
            order=order,
        )

    return decorate


def as_draft(kernel: Any) -> Kernel:
    """A shipped rung stays as it is. Any other Kernel gets the guards that a decorated one has."""
    if not isinstance(kernel, Kernel):
        raise BankmlError(
            f"expected a kernel, from @bankml.kernel(format) or bankml.ladder(format); not {kernel!r}"
        )
    if isinstance(kernel, Draft | Version | SharedKernel):
        return kernel
    if replace(kernel, name="") in _unnamed_rungs(kernel.format):
        return kernel
    return _as(Draft, replace(kernel, format=format_named(kernel.format).name))


def _unnamed_rungs(format: str) -> list[Kernel]:
    return [replace(rung, name="") for rung in (*all_rungs(format), *opt_in_rungs(format))]


def _as(kind: type, kernel: Kernel, **more: Any) -> Any:
    return kind(**{part.name: getattr(kernel, part.name) for part in fields(Kernel)} | more)


def _validate(draft: Draft) -> None:
    if not isinstance(draft.name, str) or not draft.name.strip():
        raise BankmlError(f"a kernel's name must be some text, not {draft.name!r}")
    if not (is_integer(draft.tile_rows) and 1 <= draft.tile_rows <= MAX_TILE_ROWS):
        raise BankmlError(f"tile_rows must be from 1 to {MAX_TILE_ROWS}, not {draft.tile_rows!r}")
    if not callable(draft.pack):
        raise BankmlError(f"pack must be a function from blocks to tiles, not {draft.pack!r}")
    if not isinstance(draft.activations, Activations):
        raise BankmlError(f"activations must be an Activations record, not {draft.activations!r}")
    for function in draft.matvec, *[draft.matmul] * (draft.matmul is not None):
        plain = function.py_func if is_jitted(function) else function  # type: ignore[union-attr]
        if not isinstance(plain, FunctionType) or plain.__code__.co_argcount != _ARGUMENTS:
            raise BankmlError(f"a kernel is a function of (weights, x, out), and {function!r} is not")


def _build(draft: Draft) -> Version:
    pick_rung(draft.format, (), _as(Kernel, draft))
    if draft.name.lower() in SETS or any(rung.name == draft.name for rung in all_rungs(draft.format)):
        raise BankmlError(f"{draft.name!r} is the name of one of bankml's kernels; give yours another")
    sha256, tried = draft.sha256, usual_cases(draft)
    try:
        guard(frozen := _snapshot(draft, allocates=False), tried)
    except KernelFaultError:
        raise
    except BankmlError:
        # Reference counts cost time in every call of a helper, so only code that makes arrays gets them.
        guard(frozen := _snapshot(draft, allocates=True), tried)
    pack = _GuardedPack(frozen, max(case.x.shape[1] for case in tried))
    return _as(Version, frozen, pack=pack, sha256=sha256, draft=draft)


@global_compiler_lock
def _snapshot(draft: Draft, allocates: bool) -> Kernel:
    copier, activations = Copier(allocates), draft.activations
    prepare = copier.compiled(activations.prepare)
    pack = None if draft.pack is keep_layout else Copier(allocates=True).copy(draft.pack)
    return _as(
        Kernel,
        draft,
        matvec=copier.compiled(draft.matvec),
        matmul=draft.matmul and copier.compiled(draft.matmul),
        pack=partial(_pack_whole_tiles, pack, draft.tile_rows),
        activations=activations if prepare is activations.prepare else replace(activations, prepare=prepare),
    )


def _pack_whole_tiles(pack: Callable[..., Any] | None, tile_rows: int, blocks: np.ndarray) -> np.ndarray:
    """Pads the last tile with rows of zeros, and gives the result the huge pages that its rivals have."""
    whole = np.pad(blocks, ((0, missing), (0, 0))) if (missing := -len(blocks) % tile_rows) else blocks.view()
    whole.flags.writeable = False
    if pack is None:
        tiles = whole if tile_rows == 1 else whole.reshape(-1, tile_rows, whole.shape[1])
    elif not isinstance(tiles := pack(whole), np.ndarray) or tiles.dtype.hasobject or not tiles.size:
        raise BankmlError(f"pack must return a NumPy array of tiles, not {tiles!r:.60}")
    weights = huge_empty(tiles.shape, tiles.dtype)
    weights[...] = tiles
    return weights


@dataclass(eq=False)
class _GuardedPack:
    """Packing is where a kernel first meets a model, whose rows may be longer than any tried so far."""

    kernel: Kernel
    widest: int

    def __call__(self, blocks: np.ndarray) -> np.ndarray:
        format, rows = format_named(self.kernel.format), 2 * self.kernel.tile_rows
        cols = blocks.shape[1] // format.block_bytes * format.block_weights
        with _building:
            if cols > self.widest:
                guard(self.kernel, [shaped_case(self.kernel, rows, cols, tokens) for tokens in (1, 5)])
                self.widest = cols
        return self.kernel.pack(blocks)
