"""The line to one worker process."""

import os
import re
import subprocess
import sys
import tempfile
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from multiprocessing import Pipe
from queue import SimpleQueue
from typing import Any

import psutil

from bankml.errors import BankmlError

INSTALL_COMMAND = 'pip install "bankml[gpu]"'
ANSWER_SECONDS = 120
_LOG_BYTES, _CAUSE_LENGTH = 4096, 300
_TRACEBACK_LINE = re.compile(r'^Traceback.*|^  File ".*(\n    .*)*', re.MULTILINE)
_SHORTAGE = re.compile("MemoryError|enough memory|out of (device )?memory", re.IGNORECASE)
_workers = weakref.WeakSet[subprocess.Popen[bytes]]()


def installed() -> bool:
    return find_spec("wgpu") is not None


def worker_seconds() -> float:
    """The CPU time of this process's living workers, which is its own work and no disturbance."""
    return sum(sum(psutil.Process(p.pid).cpu_times()[:2]) for p in list(_workers) if p.poll() is None)


class Link:
    """Requests go through one thread, so neither Ctrl-C nor a second caller can cut a message in two."""

    def __init__(self, subject: str) -> None:
        if not installed():
            raise BankmlError(f"GPU kernels need wgpu; add it with: {INSTALL_COMMAND}")
        self._subject, self._owner = subject, os.getpid()
        self._lost: str | None = None
        self._connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "bankml.gpu.worker", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"RUST_BACKTRACE": "0"},
                start_new_session=True,  # Ctrl-C is for this process
            )
        _workers.add(self.process)
        self._released, self._posting = SimpleQueue[int](), threading.Lock()
        self._courier = ThreadPoolExecutor(1, "bankml-gpu")
        self.close = weakref.finalize(self, _end, self.process, self._log, self._owner)

    @property
    def usable(self) -> bool:
        """A fork inherits the pipe, but not the thread that serves it."""
        return self._lost is None and self._owner == os.getpid()

    def post(self, request: str, *arguments: Any) -> Future[Any]:
        # Taken now, so that no job is freed before a request that was posted while it lived.
        with self._posting:
            released = [self._released.get() for _ in range(self._released.qsize())]
            return self._courier.submit(self._exchange, (released, request, arguments))

    def ask(self, request: str, *arguments: Any) -> Any:
        return self.post(request, *arguments).result()

    def release(self, job: int) -> None:
        """Frees it with the next request. A finaliser calls this, perhaps while `post` holds its lock."""
        self._released.put(job)

    def _exchange(self, message: tuple[list[int], str, tuple[Any, ...]]) -> Any:
        if self._lost is None:
            logged = self._log.seek(0, os.SEEK_END)  # drivers chatter when they start
            try:
                self._connection.send(message)
                if self._connection.poll(ANSWER_SECONDS):
                    return self._connection.recv()
                self._give_up(f"it did not answer in {ANSWER_SECONDS} s")
            except (EOFError, OSError):
                self._give_up(self._last_words(logged))
        if _SHORTAGE.search(self._lost or ""):
            raise BankmlError(
                f"{self._subject} is out of memory: {self._lost}. Give it a smaller share of the rows, or "
                "delete an engine that uses it. Those that are loaded will restart it on their next call"
            )
        raise BankmlError(
            f"{self._subject} was lost: {self._lost}. Sessions are as they were before this call. Call again "
            'to restart the device, or go on without it through engine.with_kernels("fast")'
        )

    def _give_up(self, reason: str) -> None:
        self._lost = reason
        self.close()

    def _last_words(self, logged: int) -> str:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        self._log.seek(max(logged, self._log.seek(0, os.SEEK_END) - _LOG_BYTES))
        words = _TRACEBACK_LINE.sub("", self._log.read().decode(errors="replace")).split()
        said = " ".join(words)[-_CAUSE_LENGTH:]
        return f"its process ended with status {self.process.returncode}{f' ({said})' if said else ''}"


def _end(process: subprocess.Popen[bytes], log: Any, owner: int) -> None:
    if owner == os.getpid():
        process.kill()
        process.wait()
    log.close()
