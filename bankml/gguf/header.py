"""Parses one GGUF file's header. Each count is held against a limit and the file's size before use."""

import mmap
import struct
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np
from gguf.constants import GGUFValueType

from bankml.errors import BankmlError
from bankml.gguf.carried import carried_formats
from bankml.gguf.formats import FORMATS_BY_ID, Format

MAGIC = b"GGUF"
DEFAULT_ALIGNMENT = 32
MAX_HEADER_BYTES = 1 << 28
MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 17
MAX_ARRAY_ITEMS = 1 << 23  # over all of a file's arrays
MAX_KEY_BYTES = 65535
MAX_NAME_BYTES = 63  # ggml's own limits, like the next
MAX_DIMENSIONS = 4

DTYPES = {
    name: np.dtype(name.lower()).newbyteorder("<")
    for name in GGUFValueType.__members__
    if name not in ("STRING", "ARRAY")
}
_TYPE_NAMES = {int(kind): kind.name for kind in GGUFValueType}
_LENGTH = struct.Struct("<Q")

Buffer = bytes | mmap.mmap


class MalformedError(BankmlError):
    """No further bytes could mend the file."""


class TruncatedError(BankmlError):
    """The file is sound as far as it goes."""


class ValueType(NamedTuple):
    item: str  # "UINT32", "STRING", ...
    is_array: bool = False

    def __str__(self) -> str:
        return f"an array of {self.item}" if self.is_array else self.item


@dataclass(frozen=True)
class TensorEntry:
    name: str
    shape: tuple[int, ...]  # NumPy's order: the last axis runs along a row
    type_id: int
    offset: int  # from the start of the data section
    format: Format | None  # what `type_id` means in this file

    @property
    def type_name(self) -> str:
        return self.format.name if self.format else f"type {self.type_id}"


@dataclass(frozen=True)
class Header:
    version: int
    metadata: dict[str, Any] = field(repr=False)
    value_types: dict[str, ValueType] = field(repr=False)
    tensors: tuple[TensorEntry, ...] = field(repr=False)
    alignment: int
    data_start: int


def aligned(offset: int, alignment: int) -> int:
    return offset + -offset % alignment


def parse_header(buffer: Buffer) -> Header:
    """Raises MalformedError or TruncatedError."""
    cursor = _Cursor(buffer)
    version = _read_version(cursor)
    tensor_count = cursor.count("the tensor count", MAX_TENSORS)
    key_count = cursor.count("the metadata key count", MAX_KEYS)
    metadata, value_types = _read_metadata(cursor, key_count)
    alignment = _alignment(metadata, value_types)
    try:
        formats = FORMATS_BY_ID | carried_formats(metadata)
    except BankmlError as error:
        raise MalformedError(str(error)) from None
    tensors = tuple(_read_tensor(cursor, formats) for _ in range(tensor_count))
    return Header(version, metadata, value_types, tensors, alignment, aligned(cursor.position, alignment))


@dataclass
class _Cursor:
    buffer: Buffer
    position: int = 0
    array_items: int = 0

    def require(self, nbytes: int) -> None:
        end = self.position + nbytes
        if end > MAX_HEADER_BYTES:
            raise MalformedError(f"the header claims at least {end} bytes; the limit is {MAX_HEADER_BYTES}")
        if end > len(self.buffer):
            raise TruncatedError(
                f"cut inside the header: expected at least {end} bytes, found {len(self.buffer)}"
            )

    def take(self, nbytes: int) -> bytes:
        self.require(nbytes)
        self.position += nbytes
        return self.buffer[self.position - nbytes : self.position]

    def integer(self, nbytes: int) -> int:
        return int.from_bytes(self.take(nbytes), "little")

    def count(self, what: str, limit: int, nbytes: int = 8) -> int:
        count = self.integer(nbytes)
        if count > limit:
            raise MalformedError(f"{what} is {count}; the limit is {limit}")
        return count

    def name(self, what: str, limit: int) -> str:
        raw = self.take(self.count(f"the length of a {what}", limit))
        try:
            return raw.decode()
        except UnicodeDecodeError:
            raise MalformedError(f"the {what} {raw[:80]!r} is not UTF-8") from None

    def strings(self, count: int) -> list[str]:
        """The hot loop of a vocabulary. Tokens need not be UTF-8, and keep their bytes as surrogates."""
        self.require(count * _LENGTH.size)
        buffer, end, unpack = self.buffer, self.position, _LENGTH.unpack_from
        limit = min(len(buffer), MAX_HEADER_BYTES)
        strings = []
        for _ in range(count):
            start = end + 8
            end = start + unpack(buffer, end)[0] if start <= limit else start
            if end > limit:
                break
            strings.append(buffer[start:end].decode("utf-8", "surrogateescape"))
        self.require(end - self.position)
        self.position = end
        return strings


def _read_version(cursor: _Cursor) -> int:
    if not MAGIC.startswith(cursor.buffer[:4]):
        raise MalformedError(f"not a GGUF file: {_describe_foreign(cursor.buffer[:512])}")
    raw = cursor.take(8)[4:]
    version = int.from_bytes(raw, "little")
    if version and not version & 0xFFFF:
        raise MalformedError(
            f"the file is big-endian (GGUF version {int.from_bytes(raw, 'big')}); only little-endian is read"
        )
    if version not in (2, 3):
        raise MalformedError(f"GGUF version {version} is not supported; versions 2 and 3 are")
    return version


def _describe_foreign(start: bytes) -> str:
    if b"<html" in start.lower() or b"<!doctype html" in start.lower():
        return "it is an HTML page, probably saved in place of the download"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; `git lfs pull` fetches the model"
    if start[8:10] == b'{"':
        return "it looks like safetensors; give the checkpoint's folder to `bankml convert`"
    return f"it starts with {start[:4]!r}, not {MAGIC!r}"


def _read_metadata(cursor: _Cursor, count: int) -> tuple[dict[str, Any], dict[str, ValueType]]:
    metadata: dict[str, Any] = {}
    value_types = {}
    for _ in range(count):
        key = cursor.name("metadata key", MAX_KEY_BYTES)
        if not key:
            raise MalformedError("a metadata key is empty")
        if key in metadata:
            raise MalformedError(f"the metadata key {key!r} appears twice")
        value_types[key] = _read_type(cursor, key)
        metadata[key] = _read_value(cursor, key, value_types[key])
    return metadata, value_types


def _read_type(cursor: _Cursor, key: str) -> ValueType:
    type_id = cursor.integer(4)
    is_array = type_id == GGUFValueType.ARRAY
    if is_array:
        type_id = cursor.integer(4)
    if type_id == GGUFValueType.ARRAY:
        raise MalformedError(f"{key!r} is an array of arrays, which ggml does not read")
    if type_id not in _TYPE_NAMES:
        raise MalformedError(f"{key!r} has the unknown value type {type_id}")
    return ValueType(_TYPE_NAMES[type_id], is_array)


def _read_value(cursor: _Cursor, key: str, kind: ValueType) -> Any:
    if kind == ValueType("STRING"):
        return cursor.take(cursor.count(f"the length of {key!r}", MAX_HEADER_BYTES)).decode(errors="replace")
    count = 1
    if kind.is_array:
        count = cursor.count(f"the item count of {key!r}", MAX_ARRAY_ITEMS)
        cursor.array_items += count
        if cursor.array_items > MAX_ARRAY_ITEMS:
            raise MalformedError(f"with {key!r}, the arrays pass the limit of {MAX_ARRAY_ITEMS} items in all")
    if kind.item == "STRING":
        return cursor.strings(count)
    dtype = DTYPES[kind.item]
    items = np.frombuffer(cursor.take(count * dtype.itemsize), dtype).tolist()
    return items if kind.is_array else items[0]


def _alignment(metadata: dict[str, Any], value_types: dict[str, ValueType]) -> int:
    kind = value_types.get("general.alignment", ValueType("UINT32"))
    if kind != ValueType("UINT32"):
        raise MalformedError(f"general.alignment must be a UINT32 integer, not {kind}")
    alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    if alignment.bit_count() != 1:
        raise MalformedError(f"general.alignment must be a power of two, not {alignment}")
    return alignment


def _read_tensor(cursor: _Cursor, formats: dict[int, Format]) -> TensorEntry:
    name = cursor.name("tensor name", MAX_NAME_BYTES)
    rank = cursor.count(f"the number of dimensions of tensor {name!r}", MAX_DIMENSIONS, nbytes=4)
    shape = tuple(reversed([cursor.integer(8) for _ in range(rank)])) or (1,)
    if prod(max(extent, 1) for extent in shape) >= 1 << 60:
        raise MalformedError(f"tensor {name!r} has the impossible shape {shape}")
    type_id, offset = cursor.integer(4), cursor.integer(8)
    return TensorEntry(name, shape, type_id, offset, formats.get(type_id))
