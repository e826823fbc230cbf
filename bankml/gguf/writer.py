"""Writes GGUF version 3, one piece of a tensor at a time."""

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from gguf.constants import GGUFValueType

from bankml.errors import BankmlError, errors_as
from bankml.files import atomic_write
from bankml.gguf.authorship import marked
from bankml.gguf.carried import carrying
from bankml.gguf.formats import Format, format_named
from bankml.gguf.header import DEFAULT_ALIGNMENT, DTYPES, MAGIC, ValueType, aligned, parse_header
from bankml.gguf.quants import Bytes, Floats, quantise
from bankml.progress import Bar

_VERSION = 3
_PIECE_WEIGHTS = 1 << 22


@dataclass(frozen=True)
class PendingTensor:
    """`pieces` is called when the tensor's turn comes, and yields its bytes in order."""

    name: str
    format: Format
    shape: tuple[int, ...]
    pieces: Callable[[], Iterable[Bytes]]

    @property
    def nbytes(self) -> int:
        return prod(self.shape[:-1]) * self.format.row_bytes(self.shape[-1])


def pending_values(name: str, values: Floats, format: str = "F32") -> PendingTensor:
    rows = values.reshape(-1, values.shape[-1])
    return PendingTensor(name, format_named(format), values.shape, lambda: [quantise(rows, format)])


def row_ranges(shape: tuple[int, ...]) -> list[tuple[int, int]]:
    """Cuts a tensor's rows into pieces small enough to hold as floats."""
    rows = prod(shape[:-1]) if all(shape) else 0
    step = max(1, _PIECE_WEIGHTS // max(1, shape[-1]))
    return [(start, min(start + step, rows)) for start in range(0, rows, step)]


def write_gguf(
    path: Path,
    metadata: Mapping[str, Any],
    tensors: Sequence[PendingTensor],
    value_types: Mapping[str, ValueType] | None = None,
    progress: bool = False,
    mark: bool = True,
) -> None:
    """Values absent from `value_types` get the types that llama.cpp's own keys mostly have.

    It replaces any file, as the cache needs. Pass a user's `path` to `outputs.check` first.
    """
    pieces = gguf_pieces(metadata, tensors, value_types, mark)
    header, total = next(pieces), sum(tensor.nbytes for tensor in tensors)
    with (
        atomic_write(path) as file,
        Bar(total=total, desc="Writing model", unit="B", unit_scale=True, disable=not progress) as bar,
    ):
        file.write(header)
        for piece in pieces:
            bar.update(file.write(piece))


def gguf_pieces(
    metadata: Mapping[str, Any],
    tensors: Sequence[PendingTensor],
    value_types: Mapping[str, ValueType] | None = None,
    mark: bool = True,
) -> Iterator[bytes | memoryview]:
    """The file's bytes. The first piece is all that comes before the tensors."""
    alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1:
        raise BankmlError(f"general.alignment must be a power of two, not {alignment!r}")
    metadata, type_ids = carrying(metadata, (tensor.format for tensor in tensors))
    keys = marked(metadata) if mark else metadata
    header = _encode_header(keys, value_types or {}, tensors, type_ids, alignment)
    parse_header(header)  # what the reader would refuse is never written
    yield header + bytes(-len(header) % alignment)
    for tensor in tensors:
        written = 0
        for piece in tensor.pieces():
            written += piece.nbytes
            yield np.ascontiguousarray(piece).data
        if written != tensor.nbytes:
            raise BankmlError(f"tensor {tensor.name!r} needs {tensor.nbytes} bytes, but {written} were given")
        yield bytes(-written % alignment)


def file_bytes(
    metadata: Mapping[str, Any],
    tensors: Sequence[PendingTensor],
    value_types: Mapping[str, ValueType],
    mark: bool = True,
) -> int:
    header = len(next(gguf_pieces(metadata, tensors, value_types, mark)))
    alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    return header + sum(aligned(tensor.nbytes, alignment) for tensor in tensors)


def _encode_header(
    metadata: Mapping[str, Any],
    value_types: Mapping[str, ValueType],
    tensors: Sequence[PendingTensor],
    type_ids: Mapping[Format, int],
    alignment: int,
) -> bytes:
    parts = [MAGIC, struct.pack("<IQQ", _VERSION, len(tensors), len(metadata))]
    for key, value in metadata.items():
        with errors_as(f"cannot store {key!r}", OverflowError, UnicodeEncodeError):
            parts += [_encode_string(key), _encode_value(value, value_types.get(key) or _usual_type(value))]
    offset = 0
    for tensor in tensors:
        rank, type_id = len(tensor.shape), type_ids.get(tensor.format, tensor.format.type_id)
        entry = struct.pack(f"<I{rank}QIQ", rank, *reversed(tensor.shape), type_id, offset)
        parts += [_encode_string(tensor.name), entry]
        offset = aligned(offset + tensor.nbytes, alignment)
    return b"".join(parts)


def _usual_type(value: Any) -> ValueType:
    names = {bool: "BOOL", int: "UINT32", float: "FLOAT32", str: "STRING"}
    if isinstance(value, list):
        return ValueType((names | {int: "INT32"})[type(value[0]) if value else str], is_array=True)
    return ValueType(names[type(value)])


def _encode_value(value: Any, kind: ValueType) -> bytes:
    items = value if kind.is_array else [value]
    prefix = struct.pack("<I", GGUFValueType[kind.item])
    if kind.is_array:
        prefix = struct.pack("<I", GGUFValueType.ARRAY) + prefix + struct.pack("<Q", len(items))
    if kind.item == "STRING":
        return prefix + b"".join(map(_encode_string, items))
    return prefix + np.array(items, DTYPES[kind.item]).tobytes()


def _encode_string(text: str) -> bytes:
    raw = text.encode("utf-8", "surrogateescape")
    return struct.pack("<Q", len(raw)) + raw
