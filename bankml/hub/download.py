"""Fetches one file whose hash is known, and goes on from where an earlier try stopped."""

import hashlib
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import requests
from filelock import FileLock

from bankml.errors import BankmlError
from bankml.files import trying_to
from bankml.gguf.guard import DownloadGuard
from bankml.gguf.header import MalformedError
from bankml.progress import Bar

MAX_FRUITLESS_TRIES = 5  # in a row, that get no further than an earlier one did
SPARE_BYTES = 256 * 2**20  # left free on the disk
UNFINISHED = ".unfinished"  # no model can have this name
_CHUNK_BYTES, _TIMEOUT_SECONDS, _FIRST_PAUSE_SECONDS = 1 << 16, 60, 0.25
_WORTH_ANOTHER_TRY = 408, 429, 500, 502, 503, 504


@dataclass(frozen=True)
class Remote:
    """`digest` is a SHA-256, or else the SHA-1 that git gives a small file."""

    name: str
    url: str = field(repr=False)
    digest: str
    nbytes: int | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)


def public_url(url: str) -> str:
    """Without the password or the query, which often hold secrets."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def require_space(folder: Path, nbytes: int) -> None:
    if nbytes + SPARE_BYTES > (free := shutil.disk_usage(folder).free):
        raise BankmlError(f"this import needs {nbytes / 1e9:.2f} GB more, and {free / 1e9:.2f} GB is free")


@contextmanager
def downloading_to(folder: Path) -> Iterator[Path]:
    """Processes take turns. An interrupted download finds its partial files in the folder that this gives."""
    unfinished = folder / UNFINISHED
    with trying_to(f"write in {folder}"):
        unfinished.mkdir(parents=True, exist_ok=True)
        with FileLock(unfinished / "lock"):
            yield unfinished


def download(remote: Remote, partial: Path, progress: bool) -> None:
    """When this returns, `partial` has the published hash. Wrong bytes are deleted, and right ones kept."""
    partial.touch()
    if partial.stat().st_size and _digest(partial, remote) == remote.digest:
        return
    with Bar(desc=remote.name, unit="B", unit_scale=True, disable=not progress) as bar:
        while True:
            try:
                resumed = _fetch(remote, partial, bar)
            except MalformedError:
                partial.unlink()
                raise
            if (found := _digest(partial, remote)) == remote.digest:
                return
            partial.write_bytes(b"")
            if not resumed:  # or else it may have been the earlier part that was wrong
                partial.unlink()
                raise BankmlError(
                    f"{remote.name} has the hash {found}, and not the published {remote.digest}"
                )


def _fetch(remote: Remote, partial: Path, bar: Bar) -> bool:
    """Returns whether the file had a beginning already."""
    furthest = start = partial.stat().st_size
    failures = 0
    while (problem := _try(remote, partial, bar)) is not None:
        size = partial.stat().st_size
        failures, furthest = 0 if size > furthest else failures + 1, max(size, furthest)
        if failures == MAX_FRUITLESS_TRIES:
            raise BankmlError(f"cannot download {public_url(remote.url)}: {problem}. Run it again to resume")
        time.sleep(failures * _FIRST_PAUSE_SECONDS)
    return start > 0


def _try(remote: Remote, partial: Path, bar: Bar) -> str | None:
    """None if it reached the end, or else what went wrong."""
    have = partial.stat().st_size
    headers = {**remote.headers, "Accept-Encoding": "identity"} | (
        {"Range": f"bytes={have}-"} if have else {}
    )
    try:
        with requests.get(remote.url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as response:
            if response.status_code == 416 and have:
                return None  # there is no more, and the hash will judge what there is
            if response.status_code in _WORTH_ANOTHER_TRY:
                return f"the server answered {response.status_code}"
            if response.status_code not in (200, 206):
                raise BankmlError(f"{public_url(remote.url)} answered {response.status_code}")
            return _save(response, remote, partial, bar)
    except requests.RequestException as error:  # its text would repeat the whole URL
        return f"the connection failed ({type(error).__name__})"


def _save(response: requests.Response, remote: Remote, partial: Path, bar: Bar) -> str | None:
    start, total = 0, response.headers.get("Content-Length", "")
    if response.status_code == 206:
        part = re.fullmatch(r"bytes (\d{1,18})-\d+/(\d+|\*)", response.headers.get("Content-Range", ""))
        if not part or int(part[1]) > partial.stat().st_size:
            partial.write_bytes(b"")
            return "the server sent another range than was asked for"
        start, total = int(part[1]), part[2]
    size = remote.nbytes or (int(total) if re.fullmatch(r"[0-9]{1,18}", total) else None)
    require_space(partial.parent, (size or 0) - partial.stat().st_size)
    bar.reset(size)
    bar.update(start)
    is_judged = not start and remote.name.lower().endswith(".gguf")
    guard = DownloadGuard(remote.name, size) if size and is_judged else None
    with partial.open("r+b") as file:
        file.truncate(file.seek(start))  # a server that ignores Range starts again from the beginning
        for count, chunk in enumerate(response.iter_content(_CHUNK_BYTES)):
            bar.update(file.write(chunk))
            if guard:
                guard.feed(chunk)
            if size and file.tell() > size:
                return None
            if not size and count % 1024 == 0:
                require_space(partial.parent, 0)
        return None if not size or file.tell() == size else "the answer ended early"


def _digest(path: Path, remote: Remote) -> str:
    is_git = len(remote.digest) == 2 * hashlib.sha1().digest_size
    hasher = hashlib.sha1(b"blob %d\0" % path.stat().st_size) if is_git else hashlib.sha256()
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hasher).hexdigest()
