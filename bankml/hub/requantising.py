"""Decides each tensor's format and importance, and quantises it a few million weights at a time."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import prod
from typing import Any

import numpy as np

from bankml import hooks
from bankml.architectures.config import is_kept_as_floats
from bankml.errors import BankmlError, errors_as
from bankml.gguf.authorship import STAMPS
from bankml.gguf.formats import FILE_TYPES, QUANTISATION_VERSION, Format, file_type_of, format_named
from bankml.gguf.header import ValueType
from bankml.gguf.importance import Imatrix
from bankml.gguf.mixtures import MIXED, RECIPE_KEY, is_matrix
from bankml.gguf.quants import NEED_IMPORTANCE, Bytes, Floats, can_dequantise, dequantise, quantise
from bankml.gguf.reader import ModelFile, Tensor
from bankml.gguf.requantised import row_pieces
from bankml.gguf.writer import PendingTensor
from bankml.hub.mixes import fitting, require_a_fit
from bankml.hub.recipes import Rule, asked_formats

_F32, _STAMP_TYPE = format_named("F32"), ValueType("UINT32")
_OUTER = "token_embd.weight", "output.weight"  # llama-imatrix leaves these out
_PER_LAYER_TABLE = "per_layer_token_embd.weight"  # and this is only looked up
_WIDE = "F32", "F16", "BF16", "Q8_0"  # at these, llama.cpp's converter leaves a checkpoint's own blocks alone


@dataclass(frozen=True)
class Original:
    """A tensor before it is quantised. `label` is the name that the user knows."""

    name: str
    label: str
    shape: tuple[int, ...]
    pieces: Callable[[], Iterator[np.ndarray]]  # its rows in order: floats, or else blocks of `packed`
    packed: Format | None = None  # what a GGUF file stores, or a checkpoint has already quantised
    stored: Tensor | None = None  # None in a checkpoint

    @classmethod
    def of(cls, tensor: Tensor) -> "Original":
        return cls(tensor.name, tensor.name, tensor.shape, partial(row_pieces, tensor), tensor.format, tensor)

    @property
    def format(self) -> Format:
        return self.packed or _F32

    @cached_property
    def is_matrix(self) -> bool:
        return is_matrix(self.stored) if self.stored else not is_kept_as_floats(self.name, self.shape)

    def floats(self) -> Iterator[Floats]:
        return (dequantise(rows, self.packed.name) if self.packed else rows for rows in self.pieces())

    def importance(self, format: Format, imatrix: Imatrix | None) -> Floats | None:
        """(experts, columns)."""
        name, shape = self.name, self.shape
        found = imatrix.for_matrix(name, shape) if imatrix else None
        if found is not None or format.name not in NEED_IMPORTANCE:
            return found
        if imatrix and name in _OUTER:
            return np.ones((1, shape[-1]), np.float32)
        lack = "the one given lacks it" if imatrix else "collect one with bankml.imatrix or llama-imatrix"
        raise BankmlError(f"ggml quantises {name!r} to {format.name} only with an importance matrix; {lack}")

    def pending(self, format: Format, imatrix: Imatrix | None) -> PendingTensor:
        # Copied: quantising twice is not always the identity.
        if format == self.packed:
            return PendingTensor(self.name, format, self.shape, partial(_copied_pieces, self))
        if not can_dequantise(self.format.name):
            raise BankmlError(f"tensor {self.name!r} is {self.format.name}, which cannot be dequantised")
        pieces = partial(_quantised_pieces, self, format, self.importance(format, imatrix))
        return PendingTensor(self.name, format, self.shape, pieces)


@dataclass(frozen=True)
class Layout:
    """A model's header, and every tensor's format, in the file's order."""

    metadata: dict[str, Any]
    value_types: dict[str, ValueType]
    formats: dict[str, Format]
    notes: tuple[str, ...] = ()
    is_llama_cpps: bool = False  # byte for byte, so it takes no mark of ours


@dataclass(frozen=True)
class Source:
    """A model to quantise, from a GGUF file or a checkpoint."""

    metadata: dict[str, Any]
    value_types: dict[str, ValueType]
    originals: dict[str, Original]

    @classmethod
    def of(cls, file: ModelFile) -> "Source":
        kept = {k: v for k, v in file.metadata.items() if not k.startswith("split.") and k != RECIPE_KEY}
        return cls(kept, file.value_types, {name: Original.of(t) for name, t in file.tensors.items()})

    @property
    def widths(self) -> dict[str, int]:
        """Of its matrices."""
        return {name: each.shape[-1] for name, each in self.originals.items() if each.is_matrix}

    def layout(self, target: Format | str | None, rules: Sequence[Rule], imatrix: Imatrix | None) -> Layout:
        """`target` is a format, a mixture, or None for the formats that it has. `rules` go on top."""
        if isinstance(target, str):
            layout = self._mixture(target, imatrix)
        else:
            layout = self._throughout(target, strictly=not rules)
        if rules:
            asked = asked_formats(list(rules), self.widths)
            formats = {name: fitting(format, self.widths[name]) for name, format in asked.items()}
            whole = target is None or len(asked) == len(self.widths)
            label = MIXED if whole else f"{target} {MIXED}"
            notes = _width_notes(asked, self.widths) + (layout.notes if len(asked) < len(self.widths) else ())
            formats, own = layout.formats | formats, {RECIPE_KEY: label}
            stamps = _stamps(self._commonest(formats)) if whole else {}  # llama.cpp prints it
            value_types = layout.value_types | dict.fromkeys(stamps, _STAMP_TYPE)
            layout = Layout(layout.metadata | stamps | own, value_types, formats, notes)
        keys = imatrix.header_keys() if imatrix else {}
        metadata = {key: value for key, value in layout.metadata.items() if key not in keys} | keys
        value_types = {key: kind for key, kind in layout.value_types.items() if key not in keys}
        notes = layout.notes + self._source_notes(layout.formats, imatrix)
        return replace(layout, metadata=metadata, value_types=value_types, notes=notes)

    def _throughout(self, target: Format | None, strictly: bool) -> Layout:
        formats = {name: each.format for name, each in self.originals.items()}
        if target is None:
            return Layout(self.metadata, self.value_types, formats)
        if strictly and target.name not in FILE_TYPES:
            require_a_fit(target, self.widths.values())
        packed = [name for name, each in self.originals.items() if each.packed and not each.stored]
        kept = packed if target.name in _WIDE else []
        formats |= {name: fitting(target, cols) for name, cols in self.widths.items() if name not in kept}
        stamps = _stamps(target)
        value_types = self.value_types | dict.fromkeys(stamps, _STAMP_TYPE)
        notes = _width_notes(dict.fromkeys(self.widths, target), self.widths)
        if kept:
            notes += (
                f"the checkpoint's {formats[kept[0]].name} blocks are kept where no recipe names a type",
            )
        return Layout(self.metadata | stamps, value_types, formats, notes)

    def _commonest(self, formats: Mapping[str, Format]) -> Format:
        weights = Counter[Format]()
        for name in self.widths:
            weights[formats[name]] += prod(self.originals[name].shape)
        return weights.most_common(1)[0][0]

    def _mixture(self, mixture: str, imatrix: Imatrix | None) -> Layout:
        shapes = {name: each.shape for name, each in self.originals.items()}
        small = hooks.llama_miniature(mixture, self.metadata, self.value_types, shapes, bool(imatrix))
        formats = {
            name: self.originals[name].format if tensor.format == _F32 else tensor.format
            for name, tensor in small.tensors.items()
        }
        # Only the order is taken: reading a file corrects some sizes by its tensors, which here are cut.
        values = small.metadata | {key: value for key, value in self.metadata.items() if key not in STAMPS}
        return Layout(values, small.value_types, formats, is_llama_cpps=True)

    def _source_notes(self, formats: Mapping[str, Format], imatrix: Imatrix | None) -> tuple[str, ...]:
        """Raises for whatever would otherwise stop the work part of the way through."""
        changed = {name: each for name, each in self.originals.items() if formats[name] != each.format}
        for name, each in changed.items():
            each.pending(formats[name], imatrix)
        notes = []
        if lossy := sorted({each.format.name for each in changed.values() if each.format.block_weights > 1}):
            notes.append(f"the source is already quantised ({', '.join(lossy)}), and that loss stays")
        if imatrix and not any(name in imatrix for name in self.widths):
            raise BankmlError("the importance matrix is of another model: it has none of this one's matrices")
        if imatrix and (
            left := [name for name in changed if name not in (*imatrix, *_OUTER, _PER_LAYER_TABLE)]
        ):
            notes.append(f"the importance matrix lacks {len(left)} matrices, starting with {left[0]!r}")
        return tuple(notes)


def quantise_rows(
    weight: Original, first: int, values: Floats, format: Format, importance: Floats | None
) -> Bytes:
    """`values` are the weight's rows from `first` on. Each expert has its own importance."""
    if importance is None:
        return quantise(values, format)
    each = prod(weight.shape[:-1]) // len(importance)
    starts = [first, *range((first // each + 1) * each, first + len(values), each)]
    parts = zip(starts, np.split(values, np.array(starts[1:], int) - first), strict=True)
    # An expert that no token reached may have no importance at all.
    own = [row if row.any() else np.ones_like(row) for row in importance]
    return np.concatenate([quantise(rows, format, own[start // each]) for start, rows in parts])


def _stamps(format: Format) -> dict[str, Any]:
    return {"general.file_type": file_type_of(format), "general.quantization_version": QUANTISATION_VERSION}


def _width_notes(asked: Mapping[str, Format], widths: Mapping[str, int]) -> tuple[str, ...]:
    widened = defaultdict(list)
    for name, target in asked.items():
        if not target.fits(widths[name]):
            widened[widths[name], target].append(name)
    return tuple(
        f"rows of {cols} weights do not fit {target.name}'s blocks of {target.block_weights}, so "
        f"{len(names)} of {len(widths)} matrices are {fitting(target, cols).name} instead, starting with "
        f"{names[0]!r}"
        for (cols, target), names in widened.items()
    )


def _copied_pieces(weight: Original) -> Iterator[Bytes]:
    for blocks in weight.pieces():
        if can_dequantise(weight.format.name):
            _refuse_non_finite(dequantise(blocks, weight.format.name), weight.label)
        yield blocks


def _quantised_pieces(weight: Original, format: Format, importance: Floats | None) -> Iterator[Bytes]:
    first = 0
    for values in weight.floats():
        _refuse_non_finite(values, weight.label)
        with errors_as(f"tensor {weight.label!r}", BankmlError):
            blocks = quantise_rows(weight, first, values, format, importance)
        if not np.isfinite(dequantise(blocks, format)).all():
            largest = np.abs(values).max()
            raise BankmlError(f"tensor {weight.label!r} reaches {largest:g}, too large for {format.name}")
        first += len(values)
        yield blocks


def _refuse_non_finite(values: Floats, label: str) -> None:
    if not np.isfinite(values).all():
        raise BankmlError(f"tensor {label!r} holds NaN or infinity")
