"""Measures a type against the unquantised model and against ggml's types of similar size."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import cycle, islice

from bankml import reference
from bankml.bench import kernel_sets, machine
from bankml.bench.records import Machine, Software
from bankml.bench.validity import failure_of, openmp_reasons
from bankml.bench.workload import token_workload
from bankml.engine import Engine
from bankml.errors import BankmlError
from bankml.gguf import Format, format_named
from bankml.gguf.formats import missing_from_ggml
from bankml.gguf.importance import Imatrix, ImatrixChoice, imatrix_of
from bankml.gguf.mixtures import name_of
from bankml.gguf.quants import NEED_IMPORTANCE
from bankml.hub.recipes import matrix_format
from bankml.model.choice import Request
from bankml.progress import quiet_unless
from bankml.quantising.activations import Model, engine_of
from bankml.quantising.mixing import rivals_named
from bankml.quantising.search import DEFAULT_FORMATS
from bankml.quantising.sensitivity import FormatChoice, is_quantised
from bankml.quantising.speeds import DEPTH, Timings, side_of, time_decoding, time_prompts
from bankml.reference.llama import LlamaCpp
from bankml.scoring.measure import DEFAULT_WINDOW, PREFILL, Scores, quality
from bankml.scoring.sides import LLAMA_CPP
from bankml.scoring.texts import Text, held_out_text, windows_of
from bankml.text.checks import checked_count

_SIMILAR = 3


@dataclass(frozen=True, eq=False)
class Compared:
    """Timings are by a side's label, and for llama.cpp by `on_llama_cpp` of it."""

    subject: str  # the label of the type in question
    scores: Scores
    prompt: int
    prefill: Timings
    decode: Timings
    stand_ins: dict[str, float]  # the share of each side's weights that its type does not fit
    with_imatrix: bool
    machine: Machine
    software: Software
    invalid_reasons: tuple[str, ...]


def on_llama_cpp(label: str) -> str:
    return f"{label} on {LLAMA_CPP}"


def evidence(
    source: Model,
    format: str | Format,
    text: Text = None,
    *,
    imatrix: ImatrixChoice = None,
    against: FormatChoice | None = None,
    kernels: Request | None = None,
    windows: int = 16,
    prompt: int = 512,
    threads: int | None = None,
    progress: bool = True,
) -> Compared:
    """Perplexity, KL divergence and CPU speed of `format`, against the unquantised model and similar types.

    `against` are types or mixtures; by default, ggml's three nearest in bits. `kernels` are for `format`.
    """
    new, importance, content = matrix_format(format), imatrix_of(imatrix), held_out_text(text)
    rivals = None if against is None else rivals_named(against)
    windows = checked_count("windows", windows, 1)
    build = reference.build_info()
    base = engine_of(source, threads, progress)
    if is_quantised(base):
        raise BankmlError(f"evidence is against F16 or BF16, and this model is {name_of(base.file)}")
    window = min(DEFAULT_WINDOW, base.context)
    prompt = checked_count("prompt", prompt, 1, base.context)
    ids = windows_of(content, base.tokenizer, window, windows).ravel().tolist()
    targets = dict.fromkeys([new, *(_similar(new, base, importance) if rivals is None else rivals)])
    targets = {target: None for target in targets if str(target) != name_of(base.file)}
    if new not in targets:
        raise BankmlError(f"the model is {new} already")
    with quiet_unless(progress):
        engines = {
            str(target): base.with_formats(
                target, imatrix=importance, kernels=kernels if target == new else None
            )
            for target in targets
        }
    _check_kernels(engines[str(new)], new)
    scores = quality(base, engines, content, window=window, windows=windows, paths=PREFILL, progress=progress)
    everyone, cells = dict(zip(scores.sides, [base, *engines.values()], strict=True)), max(prompt, DEPTH + 2)
    with ExitStack() as stack:
        sides = {}
        for label, engine in everyone.items():
            sides[label] = side_of(label, engine, base, cells)
            if not missing_from_ggml(tensor.format for tensor in engine.file.tensors.values()):
                llama = stack.enter_context(LlamaCpp(engine.file.path, base.threads, cells, kv=base.kv))
                sides[on_llama_cpp(label)] = side_of(label, llama, base)
        prefill = time_prompts(sides, list(islice(cycle(ids), prompt)), base.prefill_threads, progress)
        decode = time_decoding(sides, base.threads, progress)
    software = machine.describe_software(build)
    reasons = *build.invalid_reasons, *openmp_reasons(software, base.threads), *prefill.disturbances
    return Compared(
        subject=str(new),
        scores=scores,
        prompt=prompt,
        prefill=prefill,
        decode=decode,
        stand_ins={str(t): 1 - _fitting_share(t, base) for t in targets if isinstance(t, Format)},
        with_imatrix=importance is not None,
        machine=machine.describe_machine(),
        software=software,
        invalid_reasons=tuple(dict.fromkeys([*reasons, *decode.disturbances])),
    )


def _fitting_share(format: Format, engine: Engine) -> float:
    tensors = engine.model.decoder.weights.values()
    return sum(t.rows * t.cols for t in tensors if format.fits(t.cols)) / sum(
        t.rows * t.cols for t in tensors
    )


def _similar(new: Format, engine: Engine, imatrix: Imatrix | None) -> Sequence[Format]:
    """The nearest in bits of those that fit as much of the model, with one on each side if there is one."""
    known = [format_named(name) for name in DEFAULT_FORMATS if imatrix or name not in NEED_IMPORTANCE]
    usable = [f for f in known if f != new and _fitting_share(f, engine) >= _fitting_share(new, engine)]
    usable.sort(key=lambda format: abs(format.bits_per_weight - new.bits_per_weight))
    below = [format for format in usable if format.bits_per_weight <= new.bits_per_weight][:1]
    above = [format for format in usable if format.bits_per_weight > new.bits_per_weight][:1]
    return sorted(list(dict.fromkeys([*below, *above, *usable]))[:_SIMILAR], key=lambda f: f.bits_per_weight)


def _check_kernels(engine: Engine, format: Format) -> None:
    matmuls = token_workload(engine.file)[0].matmuls
    for kernel in {kernel for site, kernel in engine.model.kernels.items() if site.kind == format.name}:
        if not (check := kernel_sets.check(kernel, matmuls)).passed:
            raise BankmlError(f"there is no evidence to give: {failure_of(check)}")
