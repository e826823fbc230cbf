"""What is compared: an engine, or a file run by bankml or by llama.cpp."""

import os
from contextlib import ExitStack
from dataclasses import dataclass, replace

from bankml.engine import Engine, Session, load
from bankml.errors import BankmlError
from bankml.gguf import ModelFile, open_model
from bankml.gguf.mixtures import bits_per_weight, name_of
from bankml.gguf.requantised import Requantised
from bankml.hub.sources import resolve_source
from bankml.matmul.rungs import SETS
from bankml.model.choice import Request
from bankml.reference import library
from bankml.reference.llama import LlamaCpp

BANKML, LLAMA_CPP = "bankml", "llama.cpp"
SideChoice = Engine | str | os.PathLike[str]


@dataclass(frozen=True)
class ScoredContender:
    """`format` is its mixture, or the one type of its matrices. `kernels` are those that really ran.

    All but `weights` and `faults` are columns of a Quality's table, in this order.
    """

    runner: str
    model: str
    synthetic: bool
    weights: object  # equal for two sides that run the same
    format: str
    bits_per_weight: float
    file_bytes: int
    kv: str
    threads: int
    kernels: str
    faults: tuple[str, ...] = ()  # its kernels that failed their check; any leaves it without a speed


@dataclass(frozen=True)
class Located:
    """A side whose header has been read, so that it can be refused before any weights are."""

    file: ModelFile
    runner: str | Engine  # or else a set of kernels, or llama.cpp
    kernels: Request | None = None  # on top of the runner's own
    kv: str | None = None  # in place of its own


def locate(choice: SideChoice, progress: bool) -> Located:
    if isinstance(choice, Engine):
        return Located(choice.file, choice)
    if not isinstance(choice, str | os.PathLike):
        raise BankmlError(f"a side is an engine or a model's source, not {type(choice).__name__}")
    runner, source = split_runner(choice) if isinstance(choice, str) else ("fast", choice)
    return Located(open_model(resolve_source(source, progress)), runner)


def split_runner(choice: str) -> tuple[str, str]:
    prefix, colon, rest = choice.partition(":")
    return (prefix.lower(), rest) if colon and prefix.lower() in (LLAMA_CPP, *SETS) else ("fast", choice)


def start(
    side: Located, window: int, threads: int, stack: ExitStack
) -> tuple[ScoredContender, Session | LlamaCpp]:
    if side.runner == LLAMA_CPP:
        kv = side.kv or "F16"
        llama = stack.enter_context(LlamaCpp(side.file.path, threads, window, kv=kv))
        build = library.build_info().name + f", {kv} KV cache" * (kv != "F16")
        return _described(side.file, LLAMA_CPP, llama.threads, build, kv), llama
    if isinstance(side.runner, Engine):
        engine = side.runner.with_kernels(side.kernels) if side.kernels else side.runner
        engine = engine.with_kv(side.kv) if side.kv else engine
    else:
        engine = load(side.file.path, [side.runner, side.kernels], threads, window, kv=side.kv)
    if engine.context < window:
        raise BankmlError(f"a window of {window:,} tokens exceeds an engine's context of {engine.context:,}")
    described = _described(side.file, BANKML, engine.threads, engine.model.summary, engine.kv)
    return replace(described, faults=tuple(engine.model.faults)), engine.session()


def _described(file: ModelFile, runner: str, threads: int, kernels: str, kv: str) -> ScoredContender:
    weights = file if isinstance(file, Requantised) else file.path.resolve()
    size = bits_per_weight(file), sum(tensor.nbytes for tensor in file.tensors.values())
    return ScoredContender(
        runner, file.name, file.synthetic, weights, name_of(file), *size, kv, threads, kernels
    )
