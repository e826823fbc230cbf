"""A Python process that runs foreign code for this one, so that a crash or a hang there is only an error."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

import psutil

_LOG_BYTES, _CAUSE_LENGTH = 4096, 300
_TRACEBACK_LINE = re.compile(r'^Traceback.*|^  File ".*(\n    .*)*', re.MULTILINE)
_processes = weakref.WeakSet[subprocess.Popen[bytes]]()
_closed_seconds = 0.0


def worker_seconds() -> float:
    """The CPU time of this process's workers, which is its own work and no disturbance."""
    return _closed_seconds + sum(map(_cpu_seconds, list(_processes)))


def _cpu_seconds(process: subprocess.Popen[bytes]) -> float:
    return sum(psutil.Process(process.pid).cpu_times()[:2]) if process.poll() is None else 0


class Worker:
    """Runs `module`, whose one argument is the descriptor of its connection."""

    def __init__(self, module: str, variables: Mapping[str, str]) -> None:
        self.owner = os.getpid()
        self.lost: str | None = None  # why it has ended
        self.hung = False
        self._connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **variables},
                start_new_session=True,  # Ctrl-C is for this process
            )
        _processes.add(self.process)
        self.close = weakref.finalize(self, _end, self.process, self._log, self.owner)

    def exchange(self, message: Any, seconds: float) -> Any:
        """Its answer, or None once it is `lost`."""
        if self.lost is None:
            logged = self._log.seek(0, os.SEEK_END)  # libraries chatter when they start
            try:
                self._connection.send(message)
                if self._connection.poll(seconds):
                    return self._connection.recv()
                self.hung = True
                self.give_up(f"it did not answer in {seconds:g} s")
            except (EOFError, OSError):
                self.give_up(self._last_words(logged))
        return None

    def give_up(self, reason: str) -> None:
        self.lost = reason
        self.close()

    def _last_words(self, logged: int) -> str:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        self._log.seek(max(logged, self._log.seek(0, os.SEEK_END) - _LOG_BYTES))
        words = _TRACEBACK_LINE.sub("", self._log.read().decode(errors="replace")).split()
        status, said = self.process.returncode, " ".join(words)[-_CAUSE_LENGTH:]
        name = signal.strsignal(-status) if status and status < 0 else None
        return (
            f"its process ended with status {status}" + f", {name}" * bool(name) + f" ({said})" * bool(said)
        )


def _end(process: subprocess.Popen[bytes], log: Any, owner: int) -> None:
    global _closed_seconds
    if owner == os.getpid():
        _closed_seconds += _cpu_seconds(process)
        process.kill()
        process.wait()
    log.close()
