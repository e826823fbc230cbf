"""The kernels that a sweep's command line takes from files. A stored cell never supplies one."""

import os
from collections.abc import Sequence
from contextlib import suppress

from bankml.conformance.kernel_files import KernelFile, names_a_file
from bankml.errors import BankmlError
from bankml.gguf import open_model


def own_kernels(choices: Sequence[str], models: Sequence[str]) -> tuple[tuple[str, str, str], ...]:
    """Each one's choice, name and digest, so that an edit is measured again."""
    files = {choice: KernelFile.named(choice) for choice in choices if names_a_file(choice)}
    for model in models if files else ():
        with suppress(BankmlError):  # it may be no file, or only on the workers; its cells will say
            open_model(os.path.expanduser(model))  # noqa: PTH111 (it may declare a kernel's format)
    kernels = {choice: file.load() for choice, file in files.items()}
    return tuple((choice, kernel.name, getattr(kernel, "sha256", "")) for choice, kernel in kernels.items())
