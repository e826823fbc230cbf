"""A model's metadata, and its tensors as read-only views of the mapped files."""

import hashlib
import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from bankml.errors import BankmlError
from bankml.gguf.formats import Format, note_opened
from bankml.gguf.guard import admit
from bankml.gguf.header import Buffer, TensorEntry, ValueType
from bankml.gguf.ollama import corrected
from bankml.gguf.quants import Bytes, Floats, dequantise
from bankml.gguf.shards import Shard, Stamp, stamp_of

_HASHED_BYTES = 1 << 24


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    format: Format
    shape: tuple[int, ...]  # NumPy's order
    _buffer: Buffer = field(repr=False)
    _start: int = field(repr=False)

    @property
    def rows(self) -> int:
        return prod(self.shape[:-1])

    @property
    def cols(self) -> int:
        return self.shape[-1]

    @property
    def nbytes(self) -> int:
        return self.rows * self.format.row_bytes(self.cols)

    @cached_property
    def blocks(self) -> Bytes:
        """(rows, bytes a row). The view keeps the map alive."""
        flat = np.frombuffer(self._buffer, np.uint8, self.nbytes, self._start)
        return flat.reshape(self.rows, self.format.row_bytes(self.cols))

    def values(self) -> Floats:
        """A new float32 array of the tensor's shape."""
        return dequantise(self.blocks, self.format.name).reshape(self.shape)

    def release(self) -> None:
        """Drops the tensor's pages from this process. `blocks` stays valid, and reads them in again."""
        _release(self._buffer, self._start, self.nbytes)


@dataclass(frozen=True, eq=False)
class ModelFile:
    paths: tuple[Path, ...]  # every shard, in order
    name: str
    architecture: str
    synthetic: bool
    metadata: dict[str, Any] = field(repr=False)  # plain int, float, bool, str and lists of them
    value_types: dict[str, ValueType] = field(repr=False)  # how the file stores each of those
    tensors: dict[str, Tensor] = field(repr=False)
    stamps: tuple[Stamp, ...] = field(repr=False)
    _buffers: tuple[Buffer, ...] = field(repr=False)
    _absolute_paths: tuple[Path, ...] = field(repr=False)  # the working folder may change

    @property
    def path(self) -> Path:
        """The first shard, which is the one that llama.cpp must be given."""
        return self.paths[0]

    @property
    def nbytes(self) -> int:
        return sum(map(len, self._buffers))

    def sha256(self) -> str:
        """Of the file, or of the shards end to end."""
        return self._sha256

    def has_changed(self) -> bool:
        """Whether any shard has been written, replaced or removed since it was opened."""
        return tuple(self._stamps_now()) != self.stamps

    def trust_sha256(self, other: "ModelFile") -> None:
        """Spares hashing the very same files twice."""
        if other.stamps == self.stamps:
            vars(self)["_sha256"] = other.sha256()

    def _stamps_now(self) -> Iterator[Stamp | None]:
        for path in self._absolute_paths:
            try:
                yield stamp_of(path.stat())
            except OSError:
                yield None

    @cached_property
    def _sha256(self) -> str:
        # A file that was replaced is still mapped as it was. One that was written in place is not.
        for then, now in zip(self.stamps, self._stamps_now(), strict=True):
            if (
                now
                and now.inode == then.inode
                and (now.nbytes, now.written_ns) != (then.nbytes, then.written_ns)
            ):
                raise BankmlError(f"{self.path} was written to after it was opened; load it again")
        digest = hashlib.sha256()
        for buffer in self._buffers:
            for start in range(0, len(buffer), _HASHED_BYTES):
                digest.update(memoryview(buffer)[start : start + _HASHED_BYTES])
                _release(buffer, start, _HASHED_BYTES)
        return digest.hexdigest()


def open_model(path: str | os.PathLike[str]) -> ModelFile:
    inspection, shards = admit(path)
    if not inspection.tensors:
        raise BankmlError(f"{path} holds no tensors: it may be a vocabulary, but it is not a model")
    header = corrected(shards[0].header, inspection.tensors)
    note_opened(entry.format for entry in header.tensors if entry.format)
    homes = [shard for shard in shards for _ in shard.header.tensors]
    return ModelFile(
        paths=inspection.paths,
        name=inspection.name or shards[0].path.stem,
        architecture=inspection.architecture or "unknown",
        synthetic=inspection.synthetic,
        metadata=header.metadata,
        value_types=header.value_types,
        tensors={
            entry.name: _tensor(shard, entry) for shard, entry in zip(homes, header.tensors, strict=True)
        },
        stamps=tuple(shard.stamp for shard in shards),
        _buffers=tuple(shard.buffer for shard in shards),
        _absolute_paths=tuple(path.absolute() for path in inspection.paths),
    )


def read_metadata(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Also for a file that holds only a vocabulary."""
    inspection, shards = admit(path)
    return corrected(shards[0].header, inspection.tensors).metadata


def _tensor(shard: Shard, entry: TensorEntry) -> Tensor:
    start = shard.header.data_start + entry.offset
    assert entry.format  # the guard has passed it
    return Tensor(entry.name, entry.format, entry.shape, shard.buffer, start)


def _release(buffer: Buffer, start: int, nbytes: int) -> None:
    if nbytes and isinstance(buffer, mmap.mmap):
        slack = start % mmap.PAGESIZE
        buffer.madvise(mmap.MADV_DONTNEED, start - slack, nbytes + slack)
