"""Decides from headers and file sizes alone whether a GGUF file can be used. Every load comes this way."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from bankml.architectures.rotation import read_rotation
from bankml.errors import BankmlError
from bankml.gguf.header import MalformedError, TensorEntry, TruncatedError, parse_header
from bankml.gguf.hyperparameters import kv_bytes_per_token, size_faults
from bankml.gguf.layout import layout_faults, with_true_types
from bankml.gguf.shards import Shard, map_shards

Verdict = Literal["play", "refuse", "need_more"]
SYNTHETIC_KEY = "bankml.synthetic"
MAX_REASONS = 10
_FIRST_LOOK_BYTES = 1 << 20

# The second generation, not a size such as 2B, 2.5B or 27B, nor a 2-bit format.
_BONSAI_2 = re.compile(r"bonsai[\s_-]*v?2(?![0-9a-z]|\.\d+[bm]|[\s_-]bit)", re.IGNORECASE)
_UNROTATED = "it lacks the prism.hadamard keys of its Hadamard rotation, so it would print nonsense"


@dataclass(frozen=True)
class Inspection:
    """All but `verdict`, `reasons` and `paths` are empty or None where the header could not be read."""

    verdict: Verdict
    reasons: tuple[str, ...]
    paths: tuple[Path, ...]
    version: int | None = None
    name: str | None = None
    architecture: str | None = None
    synthetic: bool = False
    kv_bytes_per_token: int | None = None
    tensors: tuple[TensorEntry, ...] = field(default=(), repr=False)

    @property
    def tensor_types(self) -> dict[str, int]:
        """How many tensors have each type, commonest first."""
        return dict(Counter(tensor.type_name for tensor in self.tensors).most_common())


def inspect(path: str | os.PathLike[str]) -> Inspection:
    """Never raises for a bad file: the reasons say what is wrong."""
    return _examine(path)[0]


def admit(path: str | os.PathLike[str]) -> tuple[Inspection, list[Shard]]:
    """The very maps that were judged, so that the file cannot be swapped between the check and its use."""
    inspection, shards = _examine(path)
    if inspection.verdict != "play":
        state = "is incomplete" if inspection.verdict == "need_more" else "is refused"
        raise BankmlError(f"{path} {state}: {'; '.join(inspection.reasons)}")
    return inspection, shards


class DownloadGuard:
    """Judges a file by its header as that arrives, so that one which will be refused costs no gigabytes."""

    def __init__(self, name: str, nbytes: int) -> None:
        self._name, self._nbytes = name, nbytes
        self._start, self._next_look = bytearray(), _FIRST_LOOK_BYTES
        self._has_passed = False

    def feed(self, chunk: bytes) -> None:
        """Raises MalformedError."""
        if self._has_passed:
            return
        self._start += chunk
        if len(self._start) < self._next_look:
            return
        self._next_look = 2 * len(self._start)
        try:
            header = with_true_types(parse_header(bytes(self._start)), self._nbytes)
        except TruncatedError:
            return
        except MalformedError as fault:
            raise MalformedError(f"{self._name} is refused: {fault}") from None
        names = [tensor.name for tensor in header.tensors]
        reasons = [*_rotation_faults(header.metadata, Path(self._name)), *size_faults(header, names)]
        if faults := [*layout_faults(header, self._nbytes), *map(MalformedError, reasons)]:
            raise MalformedError(f"{self._name} is refused: {'; '.join(_judge(faults)[1])}")
        self._start, self._has_passed = bytearray(), True


def _examine(source: str | os.PathLike[str]) -> tuple[Inspection, list[Shard]]:
    path = Path(os.path.expanduser(source))  # noqa: PTH111 - Path.expanduser raises for an unknown user
    shards, faults = map_shards(path)
    if not shards:
        return Inspection(*_judge(faults), paths=(path,)), shards
    header, metadata = shards[0].header, shards[0].header.metadata
    tensors = tuple(tensor for shard in shards for tensor in shard.header.tensors)
    names = [tensor.name for tensor in tensors]
    bad_sizes = size_faults(header, names)
    faults += map(MalformedError, [*_rotation_faults(metadata, path), *_repeats(names), *bad_sizes])
    inspection = Inspection(
        *_judge(faults),
        paths=tuple(shard.path for shard in shards),
        version=header.version,
        name=_text(metadata, "general.name"),
        architecture=_text(metadata, "general.architecture"),
        synthetic=SYNTHETIC_KEY in metadata,
        kv_bytes_per_token=None if bad_sizes else kv_bytes_per_token(metadata),
        tensors=tensors,
    )
    return inspection, shards


def _judge(faults: list[BankmlError]) -> tuple[Verdict, tuple[str, ...]]:
    """A refusal outranks a cut: the rest of such a download would be wasted."""
    faults = sorted(faults, key=lambda fault: isinstance(fault, TruncatedError))
    reasons = [str(fault) for fault in faults[:MAX_REASONS]]
    if len(faults) > MAX_REASONS:
        reasons.append(f"and {len(faults) - MAX_REASONS} more")
    if not faults:
        return "play", ()
    return "need_more" if isinstance(faults[0], TruncatedError) else "refuse", tuple(reasons)


def _text(metadata: dict[str, Any], key: str) -> str | None:
    value = metadata.get(key)
    return value if isinstance(value, str) else None


def _rotation_faults(metadata: dict[str, Any], path: Path) -> Iterator[str]:
    try:
        if read_rotation(metadata):
            return
    except BankmlError as fault:
        yield str(fault).removeprefix("cannot run this model: ")
        return
    # A file name that merely ends in 2 is how people number their copies.
    names = [
        _text(metadata, "general.name"),
        _text(metadata, "general.basename"),
        path.stem.removesuffix("2"),
    ]
    if named := [name for name in names if name and _BONSAI_2.search(name)]:
        yield f"it is named {named[0]!r:.100}, a Bonsai 2 model, but {_UNROTATED}"


def _repeats(names: list[str]) -> list[str]:
    return [f"tensor {name!r} appears {count} times" for name, count in Counter(names).items() if count > 1]
