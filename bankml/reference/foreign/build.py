"""The line to one build's process."""

import os
import signal
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any

from bankml.errors import BankmlError
from bankml.reference.foreign.facts import Facts
from bankml.reference.foreign.loading import BASE
from bankml.reference.foreign.matmuls import Product
from bankml.timing import Contender
from bankml.workers import Worker

ANSWER_SECONDS = 60
_LOADING_SECONDS = 60
_MOST_HANGS = 3
_STAGING_PATIENCE = 10
Folder = str | os.PathLike[str]


class BuildFailedError(BankmlError):
    """A build crashed, hung or refused. That costs the rows that it was asked for."""

    def __init__(self, build: "Build", reason: str) -> None:
        super().__init__(f"{build.name}: {reason}")
        self.build, self.reason = build, reason


def library_folder(given: Folder, name: str) -> Path:
    """The folder itself, or the one in it where CMake leaves or installs the libraries."""
    if not isinstance(given, str | os.PathLike):
        raise BankmlError(f"{name} must be a folder of ggml's shared libraries, not {given!r}")
    top = Path(os.path.expanduser(given))  # noqa: PTH111 (pathlib's can raise)
    if not top.is_dir():
        cause = f"{top} is a file, and not a build's folder" if top.exists() else f"there is no folder {top}"
        raise BankmlError(f"{name}: {cause}")
    folders = [top / inner for inner in ("", "bin", "lib", "lib64", "build/bin")]
    if found := next((folder for folder in folders if (folder / BASE).exists()), None):
        return found.resolve()
    if any((folder / "libggml.so").exists() for folder in folders) or any(top.glob("ggml/src/libggml.so")):
        raise BankmlError(
            f"{name}: {top} has a libggml.so without {BASE}. Such a build, from before ggml's back ends were "
            "split off, cannot be driven; race its llama-bench with `bankml bench --peer`"
        )
    raise BankmlError(f"{name}: {top} has no {BASE}. Build with -DBUILD_SHARED_LIBS=ON, and give build/bin")


class Build(AbstractContextManager["Build"]):
    """Its process is stopped whenever it has no request, so its workers cannot spin through another's turn.

    After a crash or a hang, the next request starts another.
    """

    def __init__(
        self, name: str, folder: Folder, threads: int, seconds: float = ANSWER_SECONDS, llama: bool = False
    ) -> None:
        self.name, self.folder, self.threads = name, library_folder(folder, name), threads
        self._seconds, self._llama, self._hangs = seconds, llama, 0
        self._worker: Worker | None = None
        try:
            self.facts = self._start()
        except BuildFailedError as failure:
            raise BankmlError(f"{name} ({self.folder}) cannot be driven: {failure.reason}") from failure

    def ask(self, request: str, *arguments: Any, patience: float = 1) -> Any:
        if self._hangs >= _MOST_HANGS:
            raise BuildFailedError(self, f"it was given up after {_MOST_HANGS} hangs")
        if self._worker is None and self._start() != self.facts:
            raise BankmlError(f"the libraries in {self.folder} changed during the run")
        return self._exchange(request, arguments, patience * self._seconds)

    def stage(
        self, slices: Sequence[Sequence[Product]], in_cache: bool = False
    ) -> tuple[Contender, list[list[str]]]:
        """A contender that multiplies these, with a graph for each slice, and each product's path.

        A slice at a time, so that a whole model's weights are never on their way at once.
        """
        self.ask("unstage")
        paths = [self.ask("stage", products, patience=_STAGING_PATIENCE) for products in slices]
        side = self.contender(lambda place: self.ask("run_slice", place, in_cache), len(slices))
        return replace(side, bytes_read=sum(each.blocks.nbytes for part in slices for each in part)), paths

    def contender(self, run: Callable[[int], int], slices: int) -> Contender:
        """`run` takes a slice's place, and gives the nanoseconds that the build's own process measured."""
        places = cycle(range(slices))
        return Contender(
            self.name,
            lambda threads: run(next(places)),
            turn=lambda threads: nullcontext(),  # its own, so that our workers are asleep before it starts
            slices=slices,
            native_seconds=lambda ns: ns * 1e-9,
        )

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> Facts:
        # An abort would otherwise start a debugger to print its stack.
        self._worker = Worker("bankml.reference.foreign.worker", {"GGML_NO_BACKTRACE": "1"})
        try:
            facts: Facts = self._exchange("load", (self.folder, self.threads, self._llama), _LOADING_SECONDS)
        except BaseException:
            self.close()
            raise
        return facts

    def _exchange(self, request: str, arguments: tuple[Any, ...], seconds: float) -> Any:
        worker = self._worker
        assert worker
        worker.process.send_signal(signal.SIGCONT)
        try:
            answer = worker.exchange((request, arguments), seconds)
        finally:
            worker.process.send_signal(signal.SIGSTOP)
        if worker.lost:
            self._hangs += worker.hung
            self.close()
            raise BuildFailedError(self, worker.lost)
        result, refusal = answer
        if refusal is not None:
            raise BuildFailedError(self, refusal)
        return result
