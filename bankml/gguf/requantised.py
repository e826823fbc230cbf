"""A model with some tensors in other formats, held in memory."""

import hashlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

from bankml.files import cache_folder, trying_to
from bankml.gguf.authorship import marked
from bankml.gguf.header import ValueType
from bankml.gguf.quants import Bytes
from bankml.gguf.reader import ModelFile, Tensor
from bankml.gguf.writer import PendingTensor, file_bytes, gguf_pieces, row_ranges


@dataclass(frozen=True, eq=False)
class Requantised(ModelFile):
    """Its hash and `path` are those of a GGUF file of these very tensors, and never the origin's.

    That file is written only if llama.cpp or the like asks for it, and goes when this does. It has no
    name in its folder, so not even a killed notebook leaves it behind.
    """

    origin: ModelFile = field(repr=False)  # whose tensors are quantised again, so that losses never add up

    @property
    def path(self) -> Path:
        return Path(f"/proc/{os.getpid()}/fd/{self._written.fileno()}")

    @property
    def nbytes(self) -> int:
        return file_bytes(self.metadata, self.pending(), self.value_types)

    def pending(self) -> list[PendingTensor]:
        tensors = self.tensors.values()
        return [PendingTensor(t.name, t.format, t.shape, partial(row_pieces, t)) for t in tensors]

    def trust_sha256(self, other: ModelFile) -> None:
        """The stamps are the origin's, so they say nothing of these tensors."""

    @cached_property
    def _sha256(self) -> str:
        digest = hashlib.sha256()
        for piece in gguf_pieces(self.metadata, self.pending(), self.value_types):
            digest.update(piece)
        return digest.hexdigest()

    @cached_property
    def _written(self) -> IO[bytes]:
        with trying_to(f"write the requantised model to {cache_folder()}"):
            cache_folder().mkdir(parents=True, exist_ok=True)
            file = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
            file.writelines(gguf_pieces(self.metadata, self.pending(), self.value_types))
            file.flush()
        return file


def origin_of(file: ModelFile) -> ModelFile:
    return file.origin if isinstance(file, Requantised) else file


def requantised(
    file: ModelFile,
    tensors: Mapping[str, Tensor],
    metadata: dict[str, Any],
    value_types: dict[str, ValueType],
) -> Requantised:
    same = {each.name: getattr(file, each.name) for each in fields(ModelFile)}
    same.update(tensors=file.tensors | dict(tensors), metadata=marked(metadata), value_types=value_types)
    return Requantised(**same, origin=origin_of(file))


def row_pieces(tensor: Tensor) -> Iterator[Bytes]:
    for start, stop in row_ranges(tensor.shape):
        yield tensor.blocks[start:stop]
        tensor.release()
