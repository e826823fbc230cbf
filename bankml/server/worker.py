"""The one thread that runs the model, behind a queue of bounded length."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from bankml.errors import BankmlError, log
from bankml.server.errors import RefusalError
from bankml.server.registry import Registry

_LONGEST_WAIT_SECONDS = 3600
_STOPPING = "the server is stopping"


@dataclass(eq=False)
class Job:
    """`send` gets whatever `work` tells it, or an error, and last of all None."""

    work: Callable[["Job"], None]
    send: Callable[[object], None]
    cancelled: threading.Event = field(default_factory=threading.Event)

    def raise_if_cancelled(self) -> None:
        if self.cancelled.is_set():
            raise RefusalError(503, _STOPPING)  # a client that has hung up never sees it


class Worker:
    def __init__(self, registry: Registry, most_waiting: int) -> None:
        self._registry, self._most_waiting = registry, most_waiting
        self._jobs: deque[Job] = deque()  # the first is the one that runs
        self._changed, self._is_closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._serve, name="bankml-inference", daemon=True)
        self._thread.start()

    @property
    def requests(self) -> int:
        """Running and waiting."""
        return len(self._jobs)

    def submit(self, job: Job) -> None:
        with self._changed:
            if self._is_closed:
                raise RefusalError(503, _STOPPING)
            if len(self._jobs) > self._most_waiting:
                message = f"the server is busy, with {self._most_waiting} requests waiting; try again"
                raise RefusalError(429, message, "queue_full")
            self._jobs.append(job)
            self._changed.notify()

    def cancel(self, job: Job) -> None:
        job.cancelled.set()
        with self._changed:
            if job in self._jobs and job is not self._jobs[0]:
                self._jobs.remove(job)
                job.send(RefusalError(503, _STOPPING))

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            for job in self._jobs:
                job.cancelled.set()
            self._changed.notify()
        self._thread.join()
        self._registry.unload()

    def _serve(self) -> None:
        while True:
            with self._changed:
                patience = min(_LONGEST_WAIT_SECONDS, self._registry.expires - time.time())
                self._changed.wait_for(lambda: self._jobs or self._is_closed, patience)
                if self._is_closed and not self._jobs:
                    return
                job = self._jobs[0] if self._jobs else None
            if job:
                self._run(job)
            elif time.time() >= self._registry.expires != math.inf:
                self._registry.unload()

    def _run(self, job: Job) -> None:
        ending: BankmlError | None = None
        try:
            job.raise_if_cancelled()
            job.work(job)
        except BankmlError as error:
            ending = error.with_traceback(None)  # whose frames would keep an engine alive
        except Exception as error:  # a user's kernel may raise anything, and the next request must be served
            log.exception("a request failed")
            ending = RefusalError(500, f"the model raised {type(error).__name__}; the server's log has more")
        with self._changed:
            self._jobs.popleft()
        job.send(ending)
