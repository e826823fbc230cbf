"""`mine.py:NAME`: a kernel from a file. Loading one runs the file.

So only a choice that the user typed may come here. A name in a plan, a run, a tuning file or a request is
looked up on a ladder, and nowhere else.
"""

import itertools
import linecache
import os
import sys
import traceback
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import decode_source
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from bankml.conformance.draft import AnyKernel, as_draft
from bankml.errors import BankmlError

MAX_FILE_BYTES = 64 << 20
_serials = itertools.count()


def names_a_file(choice: Any) -> bool:
    """No set or rung has a name like these."""
    return isinstance(choice, str) and (":" in choice or choice.lower().endswith(".py"))


@dataclass(frozen=True)
class KernelFile:
    path: Path
    name: str

    @classmethod
    def named(cls, choice: str) -> "KernelFile":
        """Reads and compiles the file, so that a slip does not wait for a model. Nothing in it runs yet."""
        path, _, name = choice.rpartition(":")
        if not (path and name) or choice.lower().endswith(".py"):
            raise BankmlError(f"give a file and a kernel in it, as in mine.py:NAME; not {choice!r}")
        file = cls(Path(os.path.expanduser(path)).absolute(), name)  # noqa: PTH111 (never raises)
        _compiled(str(file.path), file._text())
        return file

    def load(self) -> AnyKernel:
        """By its variable, or else by its own name. Open the model first, as it may declare the format."""
        values = vars(_module_of_file(self.path, self._text()))
        kernels = {name: value for name, value in values.items() if isinstance(value, AnyKernel)}
        if kernel := ({kernel.name: kernel for kernel in kernels.values()} | kernels).get(self.name):
            return as_draft(kernel)
        known = f"its kernels are {', '.join(kernels)}" if kernels else "it has no kernels"
        if self.name in values:
            raise BankmlError(
                f"{self.name} in {self.path} is a {type(values[self.name]).__name__}, and not a kernel from "
                f"@bankml.kernel(format) or @bankml.op(op); {known}"
            )
        raise BankmlError(f"{self.path} has nothing named {self.name!r}; {known}")

    def __str__(self) -> str:
        return f"{self.path}:{self.name}"

    def _text(self) -> str:
        try:
            if self.path.stat().st_size > MAX_FILE_BYTES or not self.path.is_file():
                raise BankmlError(f"{self.path} is not a Python file of at most {MAX_FILE_BYTES >> 20} MiB")
            return decode_source(self.path.read_bytes())
        except OSError as error:
            raise BankmlError(f"cannot read the kernels in {self.path}: {error.strerror}") from error
        except (SyntaxError, ValueError) as error:
            raise BankmlError(f"cannot read the kernels in {self.path}: it is not UTF-8 text") from error


def run_as_module(filename: str, text: str) -> ModuleType:
    """Under a name of its own, so that it stands in for no library, and writes no bytecode beside itself."""
    code, module = _compiled(filename, text), ModuleType(f"kernel_file_{next(_serials)}")
    module.__file__ = filename
    sys.modules[module.__name__] = module  # a dataclass looks itself up there
    # Messages quote the text that ran, whatever becomes of the file.
    linecache.cache[filename] = len(text), None, [f"{line}\n" for line in text.split("\n")], filename
    try:
        with redirect_stdout(sys.stderr):  # a command's own output may be JSON
            exec(code, vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[module.__name__]
        lines = [
            at for frame, at in traceback.walk_tb(error.__traceback__) if frame.f_globals is vars(module)
        ]
        cause = str(error) if isinstance(error, BankmlError) else f"{type(error).__name__}: {error}"
        raise BankmlError(f"{filename} failed on line {lines[-1]}: {cause}") from error
    return module


@lru_cache(maxsize=16)  # so that a file runs once for all its kernels, and again after an edit
def _module_of_file(path: Path, text: str) -> ModuleType:
    # Last, so that it can import the modules beside it, and they hide no library.
    sys.path.append(folder := str(path.resolve().parent))
    try:
        return run_as_module(str(path), text)
    finally:
        if sys.path[-1] == folder:
            sys.path.pop()


def _compiled(filename: str, text: str) -> CodeType:
    try:
        return compile(text, filename, "exec", dont_inherit=True)
    except SyntaxError as error:
        where = f" on line {error.lineno}" if error.lineno else ""
        raise BankmlError(f"{filename} has a syntax error{where}: {error.msg}") from error
    except (ValueError, RecursionError, MemoryError) as error:
        raise BankmlError(f"{filename} is not Python that can be compiled: {error}") from error
