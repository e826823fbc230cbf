"""A user's kernel, of a matmul or an op, which is guarded and checked whenever it has changed."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache, partial
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import is_jitted

from bankml.conformance.op_check import is_shipped_op
from bankml.conformance.references import digest
from bankml.conformance.result import Conformance, Shape, failed, kind_of, together
from bankml.conformance.snapshot import Copier
from bankml.conformance.trials import Trials, check_shapes, one_at_a_time
from bankml.errors import BankmlError, KernelFaultError
from bankml.gguf import format_named
from bankml.matmul.catalogue import all_rungs, opt_in_rungs, variants
from bankml.matmul.offload import SharedKernel
from bankml.matmul.rungs import pick_rung
from bankml.text.checks import is_integer
from bankml_kernels.activations import Activations
from bankml_kernels.matmul.kernel import Kernel, keep_layout
from bankml_kernels.ops import LADDERS, OpKernel
from bankml_kernels.runtime.memory import huge_empty

if TYPE_CHECKING:
    from bankml.conformance.saving import Source

_MOST = {"tile_rows": 1024, "matmul_tiles": 65536}
AnyKernel = Kernel | OpKernel


class Saveable:
    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes a module with this kernel and all that it uses. Commands take `--kernels PATH:NAME`."""
        from bankml.conformance.saving import save  # which builds on this module

        return save(self, path)  # type: ignore[arg-type]


class Version(Saveable):
    """What a Draft's code was at one moment. It has been through the guards, and never changes.

    These are not fields, so a record that is made from it with `replace` starts afresh, and is guarded again.
    """

    name: str
    sha256: str
    draft: "Draft"
    trials: Trials
    source: "Source"

    @property
    def conformance(self) -> Conformance:
        """On the usual cases, and on the shapes of every model that it has met."""
        return together(self, self.trials.results)

    @property
    def is_outdated(self) -> bool:
        return self.draft.sha256 != self.sha256


@dataclass(frozen=True, repr=False)
class Draft(Saveable):
    """Holds the functions as the user wrote them. Whatever runs it asks for `current()` and runs that."""

    in_python: bool = field(default=False, kw_only=True)  # its plain functions are not compiled

    @property
    def sha256(self) -> str:
        """Of its code, with the helpers and constants that it uses as they are now."""
        return digest(replace(record_of(self), name=""))

    def version(self, shapes: Collection[Shape] = ()) -> Any:
        with one_at_a_time:
            latest = vars(self).get("_latest")
            if latest is None or latest.is_outdated:
                try:
                    latest = self._build(shapes)
                except KernelFaultError:
                    if not shapes:
                        raise
                    latest = self._build(())  # and meets them again, so that it remembers the fault
                vars(self)["_latest"] = latest
            latest.trials.meet(shapes)
            return latest

    def current(self) -> Any:
        version = self.version()
        version.trials.warn_if_wrong()
        return version

    def _build(self, shapes: Collection[Shape]) -> Version:
        from bankml.conformance.saving import source_of

        pick_rung(kind_of(self), (), record_of(self))
        source = source_of(self)  # now, as the cells may be edited before this version is saved
        try:
            (trials := Trials(self._snapshot(allocates=False))).meet(shapes)
        except KernelFaultError:
            raise
        except BankmlError:
            # Reference counts cost time in every call of a helper, so only code that makes arrays gets them.
            (trials := Trials(self._snapshot(allocates=True))).meet(shapes)
        if isinstance(trials.kernel, Kernel):
            version = _as(MatmulVersion, trials.kernel, pack=partial(_pack_when_tried, trials))
        else:
            version = _as(OpVersion, trials.kernel)
        vars(version).update(sha256=source.sha256, source=source, draft=self, trials=trials)
        return version

    def _compiled(self, copier: Copier, function: Any) -> Any:
        if self.in_python and not is_jitted(function):
            return Copier(allocates=True, shares_data=True).copy(function)
        return function and copier.compiled(function)

    def _snapshot(self, allocates: bool) -> AnyKernel:
        raise NotImplementedError


@dataclass(frozen=True, repr=False)
class MatmulVersion(Version, Kernel):
    pass


@dataclass(frozen=True, repr=False)
class OpVersion(Version, OpKernel):
    pass


@dataclass(frozen=True, repr=False)
class MatmulDraft(Draft, Kernel):
    def __post_init__(self) -> None:
        _require_name(self)
        for name, most in _MOST.items():
            if not (is_integer(value := getattr(self, name)) and 1 <= value <= most):
                raise BankmlError(f"{name} must be from 1 to {most}, not {value!r}")
        if not callable(self.pack):
            raise BankmlError(f"pack must be a function from blocks to tiles, not {self.pack!r}")
        if not isinstance(self.activations, Activations):
            raise BankmlError(f"activations must be an Activations record, not {self.activations!r}")
        for function in self.matvec, *[self.matmul] * (self.matmul is not None):
            _require_arguments(self, function, "matmul")

    @global_compiler_lock
    def _snapshot(self, allocates: bool) -> Kernel:
        copier, activations = Copier(allocates), self.activations
        prepare = self._compiled(copier, activations.prepare)
        pack = None if self.pack is keep_layout else Copier(allocates=True).copy(self.pack)
        return replace(
            record_of(self),
            matvec=self._compiled(copier, self.matvec),
            matmul=self._compiled(copier, self.matmul),
            pack=partial(_pack_whole_tiles, pack, self.tile_rows),
            activations=activations
            if prepare is activations.prepare
            else replace(activations, prepare=prepare),
        )


@dataclass(frozen=True, repr=False)
class OpDraft(Draft, OpKernel):
    def __post_init__(self) -> None:
        _require_name(self)
        super().__post_init__()
        if self.function is not None:
            _require_arguments(self, self.function, self.op)

    @global_compiler_lock
    def _snapshot(self, allocates: bool) -> OpKernel:
        function = self._compiled(Copier(allocates), self.function)
        return replace(record_of(self), function=function, plan=Copier(allocates=True).copy(self.plan))


def as_draft(kernel: Any) -> Any:
    """A shipped rung stays as it is. Any other record gets the guards that a decorated kernel has."""
    if not isinstance(kernel, Kernel | OpKernel):
        raise BankmlError(
            f"expected a kernel, from @bankml.kernel(format), @bankml.op(op) or bankml.ladder; not {kernel!r}"
        )
    if isinstance(kernel, Draft | SharedKernel) or hasattr(kernel, "trials") or _is_shipped(kernel):
        return kernel
    return _draft_of(replace(record_of(kernel), features=frozenset(kernel.features)))


def check(kernel: Any, shapes: Collection[Shape] = ()) -> Conformance:
    """The usual cases, and a model's `shapes`. A user's kernel goes through the guards first."""
    kernel = as_draft(kernel)
    try:
        if isinstance(kernel, Draft):
            return kernel.version(shapes).conformance
        if isinstance(kernel, Version):
            kernel.trials.meet(shapes)
            return kernel.conformance
    except KernelFaultError as fault:
        return failed(kernel, fault.problem)
    return check_shapes(pick_rung(kind_of(kernel), (), kernel), shapes, usual=True)


@lru_cache(maxsize=64)  # so that a record is guarded once, however often it is swapped in
def _draft_of(kernel: AnyKernel) -> Draft:
    if isinstance(kernel, OpKernel):
        return _as(OpDraft, kernel, in_python=True)
    # Python has no form for prompts unless it brings one, so a lone plain function is compiled.
    in_python = kernel.matmul is not None and not is_jitted(kernel.matvec)
    return _as(MatmulDraft, kernel, format=format_named(kernel.format).name, in_python=in_python)


def _is_shipped(kernel: AnyKernel) -> bool:
    if isinstance(kernel, OpKernel):
        return is_shipped_op(kernel)
    format = format_named(kernel.format).name
    return any(
        replace(rung, name=kernel.name, features=kernel.features, order=kernel.order) == kernel
        for rung in (*all_rungs(format), *opt_in_rungs(format), *variants(format))
    )


def record_of(kernel: Any) -> Any:
    return _as(Kernel if isinstance(kernel, Kernel) else OpKernel, kernel)


def _as(kind: type, kernel: AnyKernel, **more: Any) -> Any:
    parts = fields(Kernel if isinstance(kernel, Kernel) else OpKernel)
    return kind(**{part.name: getattr(kernel, part.name) for part in parts} | more)


def _require_name(kernel: AnyKernel) -> None:
    if not isinstance(kernel.name, str) or not kernel.name.strip():
        raise BankmlError(f"a kernel's name must be some text, not {kernel.name!r}")


def _require_arguments(draft: Draft, function: Any, job: str) -> None:
    if draft.in_python and callable(function) and not is_jitted(function):
        return  # Python says itself what is wrong with a call
    reference: Any = LADDERS[job][0].function if job in LADDERS else None
    arguments = signature(reference).parameters if reference else ("weights", "x", "out")
    code = getattr(getattr(function, "py_func", function), "__code__", None)
    if code is None or code.co_argcount != len(arguments):
        raise BankmlError(
            f"a {job} kernel is a function of ({', '.join(arguments)}), and {function!r} is not"
        )


def _pack_whole_tiles(pack: Any, tile_rows: int, blocks: np.ndarray) -> np.ndarray:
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


def _pack_when_tried(trials: Trials, blocks: np.ndarray) -> np.ndarray:
    """Packing is where a kernel meets a matrix, whose shape may be one that it has not been tried on."""
    kernel: Any = trials.kernel
    format = format_named(kernel.format)
    trials.meet([(len(blocks), blocks.shape[1] // format.block_bytes * format.block_weights)])
    trials.warn_if_wrong()
    return kernel.pack(blocks)
