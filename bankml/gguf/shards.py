"""Maps a GGUF file and, if it is one shard of a set, the others."""

import mmap
import os
import re
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from bankml.errors import BankmlError
from bankml.gguf.header import Buffer, Header, MalformedError, TruncatedError, parse_header
from bankml.gguf.layout import layout_faults, with_true_types

MAX_SHARDS = 512
_SHARD_NAME = re.compile(
    r"(?P<stem>.+)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE
)


class Stamp(NamedTuple):
    inode: int
    nbytes: int
    written_ns: int
    changed_ns: int  # which, unlike the other time, no program can set back


@dataclass(frozen=True)
class Shard:
    path: Path
    buffer: Buffer = field(repr=False)
    header: Header
    stamp: Stamp  # from before it was mapped


def stamp_of(status: os.stat_result) -> Stamp:
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def map_shards(path: Path) -> tuple[list[Shard], list[BankmlError]]:
    """Every shard whose header could be read, in order, and all that is wrong with the files."""
    try:
        opened = _map(path)
    except BankmlError as fault:
        return [], [fault]
    try:
        paths = _shard_paths(opened)
    except BankmlError as fault:
        return [opened], [fault]
    if len(paths) == 1:
        return [opened], layout_faults(opened.header, len(opened.buffer))
    return _map_set(opened, paths)


def _map(path: Path) -> Shard:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise MalformedError("it is a folder, not a GGUF file" if path.is_dir() else "not a regular file")
        with path.open("rb") as file:
            buffer: Buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if status.st_size else b""
    except (OSError, ValueError) as error:
        raise MalformedError(f"cannot be read: {getattr(error, 'strerror', error)}") from error
    return Shard(path, buffer, with_true_types(parse_header(buffer), len(buffer)), stamp_of(status))


def _split_value(shard: Shard, key: str, default: int | None = None) -> int:
    value = shard.header.metadata.get(key, default)
    if type(value) is not int or value < 0:
        raise MalformedError(f"{key} is missing or not a whole number")
    return value


def _shard_paths(opened: Shard) -> list[Path]:
    count = _split_value(opened, "split.count", default=1)
    if count <= 1:
        return [opened.path]
    if count > MAX_SHARDS:
        raise MalformedError(f"split.count is {count}; the limit is {MAX_SHARDS}")
    number = _split_value(opened, "split.no") + 1
    if number > count:
        raise MalformedError(f"it claims to be shard {number} of {count}")
    name = _SHARD_NAME.fullmatch(opened.path.name)
    if not name or (int(name["number"]), int(name["count"])) != (number, count):
        raise MalformedError(
            f"it is shard {number} of {count}, so its name must end in -{number:05}-of-{count:05}.gguf "
            "for the others to be found"
        )
    return [
        opened.path.with_name(f"{name['stem']}-{other:05}-of-{count:05}{name['suffix']}")
        for other in range(1, count + 1)
    ]


def _map_set(opened: Shard, paths: list[Path]) -> tuple[list[Shard], list[BankmlError]]:
    shards, faults = [], list[BankmlError]()
    for index, path in enumerate(paths):
        try:
            shard = opened if path == opened.path else _map_sibling(path, index, len(paths))
            shards.append(shard)
            found = layout_faults(shard.header, len(shard.buffer))
        except BankmlError as fault:
            found = [fault]
        faults += [type(fault)(f"shard {path.name!r}: {fault}") for fault in found]
    if not faults:
        declared = shards[0].header.metadata.get("split.tensors.count")
        held = sum(len(shard.header.tensors) for shard in shards)
        if declared != held:
            faults.append(
                MalformedError(f"split.tensors.count is {declared!r:.40}, but the shards hold {held}")
            )
    return shards, faults


def _map_sibling(path: Path, index: int, count: int) -> Shard:
    if not path.exists():
        raise TruncatedError("the file is missing")
    shard = _map(path)
    claimed = _split_value(shard, "split.no") + 1, _split_value(shard, "split.count", default=count)
    if claimed != (index + 1, count):
        raise MalformedError(f"it claims to be shard {claimed[0]} of {claimed[1]}")
    return shard
