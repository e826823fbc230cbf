"""Runs code that may crash or hang in a forked copy of this process.

A fork needs nothing pickled on the way in, and has all that is compiled so far. It has only the forking
thread, so the child must not wait for another: it uses neither ggml, BLAS nor more than one of our threads.
"""

import faulthandler
import linecache
import os
import resource
import signal
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn, TypeVar

import psutil
from llvmlite.binding.ffi import lib as llvm
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from bankml.errors import BankmlError, KernelFaultError
from bankml.files import trying_to
from bankml_kernels.runtime import memory

Result = TypeVar("Result")

CPU_LIMIT_SECONDS = 20  # for one call of a kernel; the slowest sensible one takes a small part of this
_POLL_SECONDS, _SLEEPING_POLLS = 0.1, 300
_PRINTED_BYTES = 600
_NOT_USERS = {"bankml", "bankml_kernels", "numba", "numpy", *sys.stdlib_module_names}
_SIGNALS: dict[int, str] = {
    signal.SIGSEGV: "read or wrote outside its arrays",
    signal.SIGBUS: "read or wrote outside its arrays",
    signal.SIGILL: "ran an instruction that this CPU lacks",
    signal.SIGFPE: "divided an integer by zero",
    signal.SIGPROF: "did not finish; look for an endless loop",
}


class Child:
    """The child's way to speak. Whatever stage it named last is blamed if it dies."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def stage(self, name: str) -> None:
        self._connection.send(("stage", name))

    def leave(self, kind: str, value: Any) -> NoReturn:
        try:
            self._connection.send((kind, value))
            sys.stdout.flush()
        finally:
            os._exit(0)

    def fault(self, problem: str) -> NoReturn:
        self.leave("fault", problem)

    @contextmanager
    def time_limit(self, times: float = 1) -> Iterator[None]:
        """Counts CPU time, so that a busy machine does not trip it."""
        signal.setitimer(signal.ITIMER_PROF, times * CPU_LIMIT_SECONDS)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)


def in_child(subject: str, work: Callable[[Child], Result]) -> Result:
    """What `work` returns. A BankmlError is raised again here, and a death becomes a KernelFaultError."""
    reader, writer = Pipe(duplex=False)
    with tempfile.TemporaryFile() as printed, reader:
        # Holding the compiler's locks keeps other threads from being frozen half way through using it.
        with writer, global_compiler_lock, warnings.catch_warnings():
            cpu_target.target_context.refresh()  # or every child would spend a second on it
            warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
            with trying_to("start a process to try the kernel in"), llvm._lock:
                pid = os.fork()
            if not pid:
                _work(work, Child(writer), printed.fileno())
        try:
            stage, kind, value = _listen(reader, pid)
        except BaseException:
            os.kill(pid, signal.SIGKILL)
            raise
        finally:
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if kind == "result":
            return value
        if kind == "error":
            raise value
        printed.seek(max(0, printed.seek(0, os.SEEK_END) - _PRINTED_BYTES))
        last_words = printed.read().decode(errors="replace").strip()
    problem = value or _SIGNALS.get(-code) or f"ended its process ({_ending(code)})"
    raise KernelFaultError(subject, f"{stage}: {problem}" + f"\nIt printed: {last_words}" * bool(last_words))


def on_line(filename: str, number: int) -> str:
    text = linecache.getline(filename, number).strip()
    return f"on line {number}" + f": {text}" * bool(text)


def _work(work: Callable[[Child], Any], child: Child, printed: int) -> NoReturn:
    try:
        for descriptor in 1, 2:
            os.dup2(printed, descriptor)
        sys.stdout = sys.stderr = os.fdopen(printed, "w", buffering=1)
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        memory._slabs._lock = threading.Lock()  # another thread may have held it
        child.leave("result", work(child))
    except BankmlError as error:
        child.leave("error", error)
    except BaseException as error:
        child.fault(f"raised {type(error).__name__}: {error}{_users_line(error)}")


def _users_line(error: BaseException) -> str:
    """Of a kernel in plain Python. A compiled one leaves no frame."""
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_USERS:
            return f", {on_line(frame.f_code.co_filename, number)}"
    return ""


def _listen(reader: Connection, pid: int) -> tuple[str, str, Any]:
    stage, asleep, process = "starting", 0, psutil.Process(pid)
    while asleep < _SLEEPING_POLLS:
        if reader.poll(_POLL_SECONDS):
            try:
                kind, value = reader.recv()
            except EOFError:
                return stage, "fault", None
            if kind != "stage":
                return stage, kind, value
            stage = value
        elif (status := process.status()) == psutil.STATUS_ZOMBIE and not reader.poll():
            return stage, "fault", None
        else:
            asleep = asleep + 1 if status == psutil.STATUS_SLEEPING else 0
    os.kill(pid, signal.SIGKILL)
    return stage, "fault", "waited for something that never came, such as another thread"


def _ending(code: int) -> str:
    return f"exit status {code}" if code >= 0 else str(signal.strsignal(-code))
