"""A user's kernel as a module of its own, which is kept only if it has the kernel's very digest."""

import dataclasses
import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import bankml
from bankml import outputs
from bankml.conformance import decorators
from bankml.conformance.child import Child, in_child
from bankml.conformance.draft import Draft, Version, as_draft, record_of
from bankml.conformance.kernel_files import MAX_FILE_BYTES, run_as_module
from bankml.conformance.literals import PLAIN
from bankml.conformance.module_writer import ModuleWriter
from bankml.conformance.references import Reach, digest
from bankml.conformance.result import DIGEST_LENGTH, kind_of
from bankml.errors import BankmlError, KernelFaultError
from bankml.outputs import Kind, Output, text_in
from bankml_kernels.matmul.kernel import Kernel

_SEAL = "# Saved by bankml, which replaces this file only while it is unedited: "


@dataclass(frozen=True, eq=False)
class Source:
    """Of a kernel at one moment. It has a `refusal` or else a `body`."""

    name: str
    sha256: str
    in_python: bool
    variable: str = ""
    body: str = field(default="", repr=False)
    refusal: str = ""
    values: dict[str, Any] = field(default_factory=dict, repr=False)  # to say which came out differently

    def verified(self) -> str:
        """The module's text. It is run in a child process, as it may compile and register helpers."""
        try:
            problem = self.refusal or in_child("its module", self._difference)
        except BankmlError as error:
            problem = error.problem if isinstance(error, KernelFaultError) else str(error)
        if problem:
            raise BankmlError(f"cannot save kernel {self.name!r}: {problem}")
        return _sealed(self.body)

    def _difference(self, child: Child) -> str:
        child.stage("running its module")
        values = vars(run_as_module("<its module>", self.body))
        again = as_draft(values[self.variable])
        if (again.name, again.sha256, again.in_python) == (self.name, self.sha256, self.in_python):
            return ""
        # A function comes before all that it uses, and differs if any of that does.
        differing = [
            n for n, held in self.values.items() if held is not None and digest(held) != digest(values[n])
        ]
        return f"{differing[-1] if differing else 'its code'} would not be the same in a module"


def source_of(kernel: Draft | Version) -> Source:
    """Never raises, as a kernel that cannot be saved can still be run."""
    if isinstance(kernel, Version):
        return kernel.source
    source = Source(kernel.name, kernel.sha256, kernel.in_python)  # type: ignore[attr-defined]
    try:
        variable, writer = _written(kernel)
        title = f"The {kind_of(kernel)} kernel {variable} (code {source.sha256[:DIGEST_LENGTH]})."
        body = f'"""{title} Commands take it as `--kernels FILE:{variable}`."""\n\n{writer.text()}'
        if len(body.encode()) > MAX_FILE_BYTES // 2:
            raise BankmlError(f"its constants come to more than {MAX_FILE_BYTES >> 21} MiB of text")
    except Exception as error:  # a user's objects can raise anything when they are looked at
        return dataclasses.replace(
            source, refusal=str(error) if isinstance(error, BankmlError) else repr(error)
        )
    return dataclasses.replace(source, variable=variable, body=body, values=writer.values)


def save(kernel: Draft | Version, path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise BankmlError(f"save takes the name of a file, such as 'mine.py', not {path!r}")
    output = Output(Path(path).expanduser(), SAVED_KERNEL)
    outputs.check([output])
    outputs.write({output: source_of(as_draft(kernel)).verified().encode()})
    return output.path


def _written(kernel: Any) -> tuple[str, ModuleWriter]:
    record, is_matmul = record_of(kernel), isinstance(kernel, Kernel)
    reach = Reach(record)
    for extension in reach.names.extensions():
        raise BankmlError(
            f"{extension.function.__name__} gives Numba its `{extension.name}` for the whole process, which "
            "a module cannot carry. Make it a function that the kernel calls, and restart Python"
        )
    writer = ModuleWriter(reach, kernel.format if is_matmul else None)
    writer.values[variable := writer.unused(kernel.name)] = None
    options = {
        part.name: value
        for part in dataclasses.fields(record)
        if (value := getattr(record, part.name)) is not part.default
        and not (type(value) in (*PLAIN, frozenset) and value == part.default)
    }
    package = writer.expression(bankml)
    if not decorators.could_make(kernel):
        writer.assign(variable, writer.call(f"{package}.{type(record).__name__}", **options))
        return variable, writer
    function = options.pop("matvec", None) or options.pop("function", None) or options.pop("plan")
    kind = options.pop("format" if is_matmul else "op")
    if is_matmul:
        options["activations"] = kernel.activations
        if kernel.activations is decorators.usual_activations(kind):
            del options["activations"]
    if "features" in options:
        options["features"] = sorted(kernel.features)
    if kernel.name == variable and writer.will_define(function):
        del options["name"]
    writer.decorated(
        variable, function, writer.call(f"{package}.{'kernel' if is_matmul else 'op'}", kind, **options)
    )
    return variable, writer


def _sealed(body: str) -> str:
    return f"{_SEAL}{hashlib.sha256(body.encode()).hexdigest()[:16]}\n{body}"


def _is_unedited(path: Path) -> bool:
    text = text_in(path, MAX_FILE_BYTES)
    return text == _sealed(text.partition("\n")[2])


SAVED_KERNEL = Kind("still unedited kernel", _is_unedited)
