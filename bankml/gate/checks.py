"""What a row of the gate is, what it is given, and how it counts."""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from bankml.architectures.config import is_kept_as_floats
from bankml.conformance.result import Conformance
from bankml.engine import Engine, load
from bankml.errors import BankmlError, KernelFaultError
from bankml.gate.records import Tally
from bankml.gguf import ModelFile, open_model
from bankml.gguf.formats import missing_from_ggml
from bankml.hub.sources import resolve_source
from bankml.matmul.rungs import has_exact
from bankml.model.choice import AnyKernel, Choice, resolve_for
from bankml.model.decoder import Decoder, read_decoder
from bankml.reference.llama import LlamaCpp
from bankml_kernels.ops import LADDERS

DEFAULT_SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"
SMALL_SOURCES = (
    "synthetic:tiny-qwen3:Q1_0",
    "synthetic:tiny-qwen3:Q2_0",
    "synthetic:tiny-llama:Q8_0",
    "synthetic:tiny-lfm2:Q8_0",
)
# These have ops with no exact kernel. At F32, rounding seldom changes a router's choice.
FAMILY_SOURCES = {
    family: tuple(f"synthetic:tiny-{name}:F32" for name in (family, *["gemma4moe"] * (family == "gemma4")))
    for family in ("qwen3moe", "lfm2moe", "qwen35", "qwen35moe", "bonsai2", "gemma3", "gemma4", "gpt-oss")
}
BUILT_IN_SOURCES = DEFAULT_SOURCE, *SMALL_SOURCES, *chain(*FAMILY_SOURCES.values())
INEXACT_OPS = tuple(op for op, rungs in LADDERS.items() if not has_exact(rungs))
_CONTEXT = 4096

Outcome = tuple[str, bool | np.bool_ | np.ndarray]


class NotRunError(BankmlError):
    """Something that a row needs is missing. Any other error in a row is a miss."""


@contextmanager
def needed() -> Iterator[None]:
    """A refusal inside the block means that the row cannot run."""
    try:
        yield
    except BankmlError as error:
        raise NotRunError(str(error)) from error


@dataclass(frozen=True, eq=False)
class Setup:
    """`given` is the user's model. `kernels` maps a format, an op or "*" to what stands in for "exact"."""

    given: ModelFile | None
    threads: int
    kernels: dict[str, Choice]
    progress: bool = False
    opened: dict[str, ModelFile] = field(default_factory=dict)

    @cached_property
    def model(self) -> ModelFile:
        with needed():
            file = self.given or self.open(DEFAULT_SOURCE)
        if unreadable := missing_from_ggml(tensor.format for tensor in file.tensors.values()):
            raise NotRunError(unreadable)
        return file

    @cached_property
    def small_models(self) -> list[ModelFile]:
        return [self.open(source) for source in SMALL_SOURCES]

    @property
    def models(self) -> list[ModelFile]:
        return [self.model, *(file for file in self.small_models if file.path != self.model.path)]

    def kernel(self, kind: str, default: str = "exact") -> AnyKernel:
        """The kernel under test for an op or a format."""
        try:
            return resolve_for(kind, self.kernels.get(kind.lower(), self.kernels.get("*", default)))
        except KernelFaultError:
            raise  # a miss, as nothing is lacking
        except (BankmlError, ValueError) as error:
            raise NotRunError(str(error)) from error

    def engine(self, file: ModelFile, default: str = "exact") -> Engine:
        decoder = decoder_of(file)
        if default == "exact" and (reason := why_inexact(decoder)):
            raise NotRunError(f"it does not apply to {file.name}, as {reason}")
        kernels = {kind: self.kernel(kind, default) for kind in sorted({site.kind for site in decoder.sites})}
        return load(file.path, kernels, self.threads, _CONTEXT)

    def open(self, source: str) -> ModelFile:
        self.opened[source] = open_model(resolve_source(source, self.progress))
        return self.opened[source]


@dataclass(frozen=True)
class Check:
    """A row. It fails if `run` counts fewer than `least`, so it cannot pass by checking nothing."""

    name: str
    claim: str
    least: int
    run: Callable[[Setup], Iterable[Tally]]
    needs_llama_cpp: bool = True


def tally(subject: str, outcomes: Iterable[Outcome]) -> Tally:
    """Each outcome is a name, and one verdict or an array of them."""
    passed, total, first_miss = 0, 0, None
    for name, verdicts in outcomes:
        held = np.asarray(verdicts, bool)
        passed, total = passed + int(held.sum()), total + held.size
        if first_miss is None and not held.all():
            first_miss = f"{name}, at {np.argwhere(~held)[0].tolist()}" if held.ndim else name
    return Tally(subject, passed, total, first_miss)


def tally_of_check(subject: str, result: Conformance) -> Tally:
    cases = max(1, result.cases)  # a kernel that is not safe to run gets through none
    return Tally(subject, cases - min(len(result.failures), cases), cases, next(iter(result.failures), None))


def why_inexact(decoder: Decoder) -> str | None:
    """Why no choice of kernels gives llama.cpp's bits for this architecture, if none does."""
    ops = [op for op in INEXACT_OPS if any(site.kind == op for site in decoder.sites)]
    return f"there is no exact kernel for its {', '.join(ops)}" if ops else None


def decoder_of(file: ModelFile) -> Decoder:
    with needed():
        return read_decoder(file)


def llama_beside(engine: Engine, cells: int, **options: Any) -> LlamaCpp:
    """On the same file. Only a lone token's bits depend on threads, so it gets the count for decoding."""
    context = engine.model.decoder.config.same_rope_context(cells)
    return LlamaCpp(engine.file.path, engine.threads, context, **options)


def random_ids(engine: Engine, count: int, seed: int = 0) -> list[int]:
    return np.random.default_rng(seed).integers(0, engine.model.decoder.vocabulary_size, count).tolist()


def formats_of(file: ModelFile) -> tuple[str, ...]:
    matrices = (t for t in file.tensors.values() if not is_kept_as_floats(t.name, t.shape))
    return tuple(sorted({tensor.format.name for tensor in matrices}))


def title(file: ModelFile) -> str:
    return f"{file.name} {'+'.join(formats_of(file))}"


def each_engine(
    setup: Setup,
    files: Iterable[ModelFile],
    compare: Callable[[Engine], Iterable[Outcome]],
    default: str = "exact",
) -> Iterator[Tally]:
    """One at a time, since an engine holds its own copy of the weights."""
    gc.collect()  # an earlier row's packed weights may be waiting in a cycle
    for file in files:
        engine = setup.engine(file, default)
        kernels = (f"{kind} {'+'.join(names)}" for kind, names in engine.kernel_names.items())
        yield tally(f"{title(file)} ({', '.join(kernels)})", compare(engine))
        del engine
