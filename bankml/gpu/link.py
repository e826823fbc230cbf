"""The line to one worker process."""

import os
import re
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.util import find_spec
from queue import SimpleQueue
from typing import Any

from bankml.errors import BankmlError
from bankml.workers import Worker

INSTALL_COMMAND = 'pip install "bankml[gpu]"'
ANSWER_SECONDS = 120
_SHORTAGE = re.compile("MemoryError|enough memory|out of (device )?memory", re.IGNORECASE)


def installed() -> bool:
    return find_spec("wgpu") is not None


class Link(Worker):
    """Requests go through one thread, so neither Ctrl-C nor a second caller can cut a message in two."""

    def __init__(self, subject: str) -> None:
        if not installed():
            raise BankmlError(f"GPU kernels need wgpu; add it with: {INSTALL_COMMAND}")
        super().__init__("bankml.gpu.worker", {"RUST_BACKTRACE": "0"})
        self._subject = subject
        self._released, self._posting = SimpleQueue[int](), threading.Lock()
        self._courier = ThreadPoolExecutor(1, "bankml-gpu")

    @property
    def usable(self) -> bool:
        """A fork inherits the pipe, but not the thread that serves it."""
        return self.lost is None and self.owner == os.getpid()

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
        answer = self.exchange(message, ANSWER_SECONDS)
        if self.lost is None:
            return answer
        if _SHORTAGE.search(self.lost):
            raise BankmlError(
                f"{self._subject} is out of memory: {self.lost}. Give it a smaller share of the rows, or "
                "delete an engine that uses it. Those that are loaded will restart it on their next call"
            )
        raise BankmlError(
            f"{self._subject} was lost: {self.lost}. Sessions are as they were before this call. Call again "
            'to restart the device, or go on without it through engine.with_kernels("fast")'
        )
