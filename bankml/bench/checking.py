"""`bankml.check`, and the shapes that a model adds to it."""

from bankml.bench.measure import Source, file_of
from bankml.bench.workload import token_workload
from bankml.conformance import draft
from bankml.conformance.draft import AnyKernel, as_draft
from bankml.conformance.result import Conformance, Shape, kind_of
from bankml.errors import BankmlError
from bankml.gguf import ModelFile
from bankml.gguf.formats import AFTER_REDEFINING
from bankml.model.decoder import read_decoder
from bankml_kernels.ops import LADDERS


def check(kernel: AnyKernel, model: Source | None = None) -> Conformance:
    """Compares a matmul's or an op's kernel with float64, on inputs that are known to break kernels.

    With a `model`, it is tried on that model's own shapes too.
    """
    kernel = as_draft(kernel)
    shapes = () if model is None else model_shapes(file_of(model, progress=True), kind_of(kernel))
    return draft.check(kernel, shapes)


def model_shapes(file: ModelFile, kind: str) -> list[Shape]:
    """Of an op or a format, once for each place where it runs."""
    if kind in LADDERS:
        decoder = read_decoder(file)
        if not (sites := [site for site in decoder.sites if site.kind == kind]):
            raise BankmlError(f"{file.name!r} has no {kind}")
        return [site.checked_shape for site in sites]
    matmuls = token_workload(file)[0].matmuls
    if kind not in (formats := dict.fromkeys(matmul.format for matmul in matmuls)):
        if str(kind) in map(str, formats):
            raise BankmlError(
                f"{file.name!r} has another definition of {kind} than the kernel's. {AFTER_REDEFINING}"
            )
        raise BankmlError(f"{file.name!r} has no {kind} weights, only {', '.join(formats)}")
    return [(matmul.rows, matmul.cols) for matmul in matmuls if matmul.format == kind]
