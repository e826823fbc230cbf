"""Tries each matrix in each format, with the rest of the model as it is."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from bankml.engine import Engine
from bankml.errors import BankmlError
from bankml.gguf import Format
from bankml.gguf.importance import ImatrixChoice, imatrix_of
from bankml.gguf.mixtures import name_of
from bankml.hub.mixes import fitting, require_a_fit
from bankml.hub.recipes import matcher, matching, matrix_format
from bankml.progress import Bar
from bankml.quantising.activations import Model, checked_window, engine_of
from bankml.quantising.trials import DEFAULT_WINDOW, DEFAULT_WINDOWS, MAX_WINDOW, Trials
from bankml.scoring.texts import Text, calibration_text, windows_of
from bankml.text.checks import checked_count

MAX_FORMATS = 32
FormatChoice = str | Format | Sequence[str | Format]


@dataclass(frozen=True, eq=False)
class Trial:
    tensor: str
    shape: tuple[int, ...]
    format: Format  # that was asked for
    stored_as: Format  # which is its stand-in, if it does not fit
    kl: np.ndarray  # for each scored token


@dataclass(frozen=True, eq=False)
class Sensitivities:
    model: str
    synthetic: bool
    reference: str  # the unchanged model's format or mixture
    reference_is_quantised: bool
    kernels: str
    windows: int
    window: int
    with_imatrix: bool
    reused: int  # trials that an earlier call had finished
    trials: tuple[Trial, ...]


def formats_of(choice: FormatChoice) -> list[Format]:
    listed = [choice] if isinstance(choice, str | Format) or not isinstance(choice, Sequence) else choice
    if not 0 < len(listed) <= MAX_FORMATS:
        raise BankmlError(f"give from 1 to {MAX_FORMATS} formats, not {len(listed)}")
    formats = list(dict.fromkeys(map(matrix_format, listed)))
    if len({str(format) for format in formats}) < len(formats):
        raise BankmlError("two of the formats have one name; define each under its own")
    return formats


def is_quantised(engine: Engine) -> bool:
    return any(tensor.format.block_weights > 1 for tensor in engine.model.decoder.matrices.values())


def sensitivity(
    source: Model,
    formats: FormatChoice,
    text: Text = None,
    *,
    imatrix: ImatrixChoice = None,
    tensors: str | Iterable[str] = "*",
    window: int = DEFAULT_WINDOW,
    windows: int = DEFAULT_WINDOWS,
    threads: int | None = None,
    progress: bool = True,
) -> Sensitivities:
    """KL divergence by matrix and format. After an interrupt, the same call goes on where it stopped.

    `source` is an engine or a model's source; a checkpoint is taken as F16. `text` is a string, a
    pathlib.Path, or by default a built-in text. `tensors` are patterns such as "blk.*.ffn_down".
    """
    asked, importance = formats_of(formats), imatrix_of(imatrix)
    content, windows = calibration_text(text), checked_count("windows", windows, 1)
    engine = engine_of(source, threads, progress)
    ids = windows_of(content, engine.tokenizer, checked_window(engine, window, MAX_WINDOW), windows)
    trials = Trials(engine, ids, importance)
    weights, patterns = engine.model.decoder.weights, [tensors] if isinstance(tensors, str) else list(tensors)
    chosen = {name for pattern in patterns or [""] for name in matching(pattern, matcher(pattern), weights)}
    widths = {name: tensor.cols for name, tensor in weights.items() if name in chosen}
    for format in asked:  # whatever would be refused, before any of the work
        require_a_fit(format, widths.values(), "to be tried")
        trials.source.layout(None, [(str(format), widths.__contains__, format)], importance)
    work = [(name, format, fitting(format, cols)) for name, cols in widths.items() for format in asked]
    done = [
        Trial(name, trials.source.originals[name].shape, format, own, trials.kl(name, own))
        for name, format, own in Bar(work, "trying", unit="trial", disable=not progress)
    ]
    return Sensitivities(
        model=engine.name,
        synthetic=engine.file.synthetic,
        reference=name_of(engine.file),
        reference_is_quantised=is_quantised(engine),
        kernels=engine.model.summary,
        windows=len(ids),
        window=ids.shape[1],
        with_imatrix=importance is not None,
        reused=trials.journal.reused,
        trials=tuple(done),
    )
