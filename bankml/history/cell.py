"""One measurement of a sweep, in a process of its own.

A crash then costs only that cell, and no thread of a Dask worker runs inside the process that is timed.
The heavy imports wait for the host's lock, because they would disturb whoever holds it.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Literal

from bankml.errors import BankmlError
from bankml.history.hosts import host_lock
from bankml.version import __version__

_EXIT_REFUSED = 3
# Dask sets these for its workers. They would make a cell run differently there than here.
DASK_VARIABLES = ("MALLOC_TRIM_THRESHOLD_", "OMP_NUM_THREADS")


@dataclass(frozen=True)
class Cell:
    """Its kernels share the cell, and so its host and its rounds: every ratio between them is paired."""

    model: str
    kernels: tuple[str, ...]
    threads: int | None  # None: the host's default
    depth: int | None  # None: a prompt and the decoding after it, end to end
    quick: bool
    code: str  # the bankml and the kernels that must measure it
    file_state: str = ""  # a digest of a local or imported model
    # For each of `kernels` that is in a file: that choice, the kernel's name, and its digest.
    own_kernels: tuple[tuple[str, str, str], ...] = ()

    @property
    def first_contender(self) -> str:
        return next(
            (name for choice, name, _ in self.own_kernels if choice == self.kernels[0]), self.kernels[0]
        )

    @property
    def key(self) -> str:
        return json.dumps(asdict(self))

    def __str__(self) -> str:
        what = "end to end" if self.depth is None else f"depth {self.depth}"
        return f"{self.model}, threads {self.threads or 'default'}, {what}"


@dataclass(frozen=True)
class Outcome:
    """`text` is the result, or the reason for having none. A host that refuses one cell will refuse all."""

    status: Literal["measured", "failed", "refused"]
    text: str


def code_version() -> str:
    from bankml.bench.machine import bankml_sha256
    from bankml_kernels.runtime.sources import source_sha256

    return f"bankml {__version__} ({bankml_sha256()[:12]}) with kernels {source_sha256()[:12]}"


def run_cell(key: str) -> Outcome:
    return run_apart("bankml.history.cell", key)


def run_apart(module: str, argument: str) -> Outcome:
    """Runs a module whose main program is `answer_under_lock`."""
    environment = {name: value for name, value in os.environ.items() if name not in DASK_VARIABLES}
    lifeline, held = os.pipe()
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", module, argument],
            stdin=lifeline,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env=environment | {"PYTHONIOENCODING": "utf-8"},
        )
    finally:
        os.close(lifeline)
        os.close(held)
    if child.returncode == 0:
        return Outcome("measured", child.stdout)
    if child.returncode < 0:
        return Outcome("failed", f"its process died: {signal.strsignal(-child.returncode)}")
    reason = child.stderr.strip().rpartition("\n")[2] or f"its process exited with {child.returncode}"
    return Outcome("refused" if child.returncode == _EXIT_REFUSED else "failed", reason)


def _end_with_parent() -> None:
    """Nobody would collect an orphan's result, and it would keep the host from the next cell."""
    os.read(0, 1)
    os._exit(1)


def answer_under_lock(work: Callable[[], bytes], code: str) -> int:
    """Prints what `work` gives, if this host has that code. Returns the exit status."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with os.fdopen(os.dup(1), "wb") as result:
        os.dup2(2, 1)  # whatever a library prints stays out of the result
        try:
            lock = host_lock().acquire()
        except OSError as error:
            print(f"it cannot take its lock ({error}); set BANKML_LOCK to another file", file=sys.stderr)
            return _EXIT_REFUSED
        with lock:
            if code_version() != code:
                print(f"it has {code_version()}, and the sweep is of {code}", file=sys.stderr)
                return _EXIT_REFUSED
            try:
                result.write(work())
            except BankmlError as error:
                print(" ".join(str(error).split()), file=sys.stderr)
                return 1
    return 0


def _measure(cell: Cell) -> bytes:
    from bankml.bench.measure import measure
    from bankml.bench.options import END_TO_END, options_of
    from bankml.bench.records import DEPTH, to_json
    from bankml.history.own_kernels import own_kernels
    from bankml.matmul.threads import resolve_threads

    for (choice, _, sha256), (*_, found) in zip(
        cell.own_kernels, own_kernels(cell.kernels, [cell.model]), strict=True
    ):
        if found != sha256:
            raise BankmlError(f"{choice} is not the code that the sweep began with")
    # Depth 0 is timed beside every depth, so that the cost of depth is a ratio within one host too.
    only, depths = (END_TO_END, None) if cell.depth is None else (DEPTH, (0, cell.depth))
    options = options_of(only, cell.quick, depth=depths)
    return to_json(measure(cell.model, resolve_threads(cell.threads), cell.kernels, options))


if __name__ == "__main__":
    _cell = Cell(**json.loads(sys.argv[1]))
    sys.exit(answer_under_lock(lambda: _measure(_cell), _cell.code))
