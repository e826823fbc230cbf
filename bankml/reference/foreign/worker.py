"""The process that a build runs in. A request names a method of `Matmuls` or of `Model`."""

import ctypes
import resource
import signal
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from bankml.errors import BankmlError
from bankml.reference.foreign.facts import Facts
from bankml.reference.foreign.loading import Libraries

_PR_SET_PDEATHSIG = 1


class _Server:
    def __init__(self) -> None:
        self.parts: list[Any] = [self]

    def load(self, folder: Path, threads: int, with_llama: bool) -> Facts:
        libraries = Libraries(folder)
        if with_llama:
            libraries.open("libllama.so")
        from bankml.reference.foreign.matmuls import Matmuls
        from bankml.reference.foreign.model import Model

        facts = libraries.facts()
        matmuls = Matmuls(libraries, facts, threads)
        self.parts += matmuls, Model(libraries, matmuls)
        return facts


def main(descriptor: int) -> None:
    # It is stopped between its turns, and would then never see its connection close.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    connection, server = Connection(descriptor), _Server()
    while True:
        request, arguments = connection.recv()
        method = next(getattr(part, request) for part in server.parts if hasattr(part, request))
        try:
            connection.send((method(*arguments), None))
        except BankmlError as refusal:
            connection.send((None, str(refusal)))


if __name__ == "__main__":
    main(int(sys.argv[1]))
