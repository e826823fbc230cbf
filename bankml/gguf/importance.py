"""An importance matrix, and llama-imatrix's file of one."""

import hashlib
import io
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from bankml import outputs
from bankml.errors import BankmlError
from bankml.files import trying_to
from bankml.gguf.header import MAGIC
from bankml.gguf.quants import Floats
from bankml.gguf.reader import open_model
from bankml.gguf.writer import pending_values, write_gguf
from bankml.outputs import Kind, Output

MAX_FILE_BYTES = 2 << 30  # the largest mixtures of experts have about half of this
_SUMS, _COUNTS, _MARK = ".in_sum2", ".counts", "bankml.imatrix"
_NAME_BYTES = 127  # llama-quantize keeps this much of a file's name


@dataclass(frozen=True, eq=False, repr=False)
class Imatrix(Mapping[str, Floats]):
    """From a matrix's name to the mean square of each of its inputs: (columns,), or (experts, columns)."""

    sums: dict[str, Floats]  # of squares, (experts, columns)
    counts: dict[str, Floats]  # of tokens, (experts, 1)
    datasets: tuple[str, ...]
    chunk_count: int
    chunk_size: int
    path: Path | None = field(default=None)  # if it was read from a file

    def __getitem__(self, name: str) -> Floats:
        key = name if name in self.sums else f"{name}.weight"
        sums, counts = self.sums[key], self.counts[key]
        means = np.divide(sums, counts, out=np.ones_like(sums), where=counts > 0)  # as llama-quantize does
        return means[0] if len(means) == 1 else means

    def __iter__(self) -> Iterator[str]:
        return iter(self.sums)

    def __len__(self) -> int:
        return len(self.sums)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Imatrix) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        size = f" of {self.chunk_size:,}" * bool(self.chunk_size)  # the older file does not say
        return f"<Imatrix of {len(self)} matrices, from {self.chunk_count:,} windows{size}>"

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for name in sorted(self):
            digest.update(name.encode() + self[name].tobytes())
        return digest.hexdigest()

    def for_matrix(self, name: str, shape: tuple[int, ...]) -> Floats | None:
        """(experts, columns), if it has the matrix."""
        if name not in self.sums:
            return None
        if (means := self[name]).size != (needed := int(np.prod(shape[:-2])) * shape[-1]):
            raise BankmlError(
                f"the importance matrix is of another model: it has {means.size:,} values for {name!r}, "
                f"which needs {needed:,}"
            )
        return means.reshape(-1, shape[-1])

    def header_keys(self) -> dict[str, Any]:
        """What llama-quantize records of it in a model."""
        names = {"file": self.path.name if self.path else None, "dataset": next(iter(self.datasets), None)}
        keys: dict[str, Any] = {
            key: os.fsencode(name.rpartition("/")[2])[:_NAME_BYTES].decode(errors="surrogateescape")
            for key, name in names.items()
            if name is not None
        }
        keys |= {"entries_count": len(self)} | (
            {"chunks_count": self.chunk_count} if self.chunk_count else {}
        )
        return {f"quantize.imatrix.{key}": value for key, value in keys.items()}

    def save(self, path: str | os.PathLike[str]) -> None:
        """As GGUF, which llama-quantize's --imatrix takes."""
        outputs.check([target := Output(Path(path).expanduser(), IMATRIX)])
        metadata = {
            "general.type": "imatrix",
            "imatrix.datasets": list(self.datasets),
            "imatrix.chunk_count": self.chunk_count,
            "imatrix.chunk_size": self.chunk_size,
            _MARK: True,
        }
        parts = (_SUMS, self.sums), (_COUNTS, self.counts)
        tensors = [pending_values(name + end, arrays[name]) for name in sorted(self) for end, arrays in parts]
        write_gguf(target.path, metadata, tensors)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Imatrix":
        """Either of llama-imatrix's forms: GGUF, or the older `.dat`."""
        if not isinstance(path, str | os.PathLike):
            raise BankmlError(f"an importance matrix comes from bankml.imatrix or a file, not {path!r:.60}")
        file = Path(path).expanduser()
        with trying_to(f"read {file}"):
            if file.stat().st_size > MAX_FILE_BYTES or not file.is_file():
                raise BankmlError(f"{file} is not an importance matrix: that is a file of at most 2 GiB")
            with file.open("rb") as opened:
                is_gguf = opened.read(len(MAGIC)) == MAGIC
            loaded = _read_gguf(file) if is_gguf else _read_dat(file)
        for name, means in loaded.items():
            if not (np.isfinite(means).all() and (means >= 0).all()):
                raise BankmlError(f"{file} is damaged: {name!r} has values that are negative or not finite")
        return loaded


ImatrixChoice = Imatrix | str | os.PathLike[str] | None


def imatrix_of(choice: ImatrixChoice) -> Imatrix | None:
    if choice is None or isinstance(choice, Imatrix):
        return choice
    return Imatrix.load(choice)


def _read_gguf(path: Path) -> Imatrix:
    file = open_model(path)
    if not (names := [name.removesuffix(_SUMS) for name in file.tensors if name.endswith(_SUMS)]):
        raise BankmlError(f"{path} is a GGUF file, but not an importance matrix: no tensor ends in {_SUMS}")
    sums, counts = {}, {}
    for name in names:
        own, tokens = file.tensors[name + _SUMS], file.tensors.get(name + _COUNTS)
        if tokens is None or not own.cols or tokens.rows * tokens.cols != own.rows:
            raise BankmlError(f"{path} is damaged: the counts of {name!r} are missing or do not fit its sums")
        sums[name], counts[name] = own.values().reshape(own.rows, -1), tokens.values().reshape(-1, 1).round()
    datasets, *chunks = (file.metadata.get(f"imatrix.{k}") for k in ("datasets", "chunk_count", "chunk_size"))
    count, size = (value if isinstance(value, int) and 0 <= value < 2**32 else 0 for value in chunks)
    return Imatrix(
        sums, counts, tuple(map(str, datasets if isinstance(datasets, list) else ())), count, size, path
    )


def _read_dat(path: Path) -> Imatrix:
    """A count of entries; each one's name, calls and values; then perhaps the chunks and the text's name."""
    data = path.read_bytes()
    file = io.BytesIO(data)

    def take(nbytes: int) -> bytes:
        if len(taken := file.read(nbytes)) < nbytes:
            raise BankmlError(f"{path} is cut short, or is not an importance matrix")
        return taken

    def number(least: int = 0) -> int:
        if (value := int.from_bytes(take(4), "little", signed=True)) < least:
            raise BankmlError(f"{path} is damaged, or is not an importance matrix")
        return value

    sums, counts = {}, {}
    for _ in range(number(1)):
        name, calls = take(number(1)).decode(errors="replace"), number()
        sums[name] = np.frombuffer(take(4 * number(1)), "<f4").reshape(1, -1).copy()
        counts[name] = np.full((1, 1), max(1, calls), np.float32)
    chunks = number() if file.tell() < len(data) else 0
    dataset = os.fsdecode(take(number())) if file.tell() < len(data) else ""
    return Imatrix(sums, counts, (dataset,) * bool(dataset), chunks, 0, path)


IMATRIX = Kind("importance matrix", lambda path: _MARK in open_model(path).metadata)
