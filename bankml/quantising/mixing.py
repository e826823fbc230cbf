"""Searches for a mix on one part of a text, and holds it against llama.cpp's mixtures on another."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from bankml.bench import machine
from bankml.bench.records import Machine
from bankml.engine import Engine
from bankml.errors import BankmlError, errors_as, log
from bankml.gguf import Format
from bankml.gguf.importance import Imatrix, ImatrixChoice, imatrix_of
from bankml.gguf.mixtures import MIXED, target_named
from bankml.gguf.requantised import Requantised
from bankml.hub.requantising import Source
from bankml.progress import quiet_unless
from bankml.quantising import trials
from bankml.quantising.activations import DEFAULT_WINDOWS, Model, dataset_name, engine_of
from bankml.quantising.budgets import checked_rate, checked_size, layout_bytes
from bankml.quantising.search import DEFAULT_FORMATS, Found, Request, search
from bankml.quantising.sensitivity import FormatChoice, formats_of, is_quantised
from bankml.quantising.speeds import Timings, side_of, time_decoding
from bankml.scoring.measure import DEFAULT_WINDOW, PREFILL, Scores, quality
from bankml.scoring.texts import CALIBRATION, Text, calibration_text, split_text, text_of, windows_of
from bankml.text.checks import checked_count

CONTROL, TRIAL_WINDOWS, CHECK_WINDOWS, MAX_RIVALS = "control", 8, 8, 12
_MIXTURES = "Q8_0_MIX", "Q6_K_MIX", "Q5_K_M", "Q4_K_M", "Q4_K_S", "Q3_K_M", "Q2_K_MIX", "IQ2_M", "IQ2_XXS_MIX"


@dataclass(frozen=True, eq=False)
class Mixed:
    """`scores`, `timings` and `nbytes` are by label: MIXED, then each rival."""

    engine: Engine
    found: Found
    tokens_per_s: float | None  # the budget
    scores: Scores
    timings: Timings
    nbytes: dict[str, int]
    machine: Machine
    reference_is_quantised: bool
    is_unchanged: bool
    imatrix_was_given: bool
    search_seconds: float
    check_seconds: float


def mix(
    source: Model,
    *,
    size: int | str | None = None,
    tokens_per_s: float | None = None,
    text: Text = None,
    held_out: Text = None,
    imatrix: ImatrixChoice = None,
    formats: FormatChoice | None = None,
    against: FormatChoice | None = None,
    windows: int = TRIAL_WINDOWS,
    check_windows: int = CHECK_WINDOWS,
    threads: int | None = None,
    progress: bool = True,
) -> Mixed:
    """The formats that give the least KL divergence within a size, a decoding speed on this machine, or both.

    `size` is the file's: bytes, "270MB", or a mixture such as "Q4_K_M" for the size of that. The last quarter
    of `text` is held out for the check, unless `held_out` is given. `formats` are those to choose from.
    `against` are the mixtures to compare with; by default, llama.cpp's three nearest in size.
    """
    if size is None and tokens_per_s is None:
        raise BankmlError("give a budget: size, tokens_per_s, or both")
    budget = None if size is None else checked_size(size)
    rate = None if tokens_per_s is None else checked_rate(tokens_per_s)
    candidates, given = formats_of(DEFAULT_FORMATS if formats is None else formats), imatrix_of(imatrix)
    rivals = None if against is None else rivals_named(against)
    windows = checked_count("windows", windows, 1)
    check_windows = checked_count("check_windows", check_windows, 1)
    if held_out is None:
        seen, unseen = split_text(text_of(CALIBRATION if text is None else text))
    else:
        seen, unseen = calibration_text(text), text_of(held_out)
    engine, start = engine_of(source, threads, progress), time.perf_counter()
    if isinstance(engine.file, Requantised):
        raise BankmlError("a mix starts from a file's own weights, and this engine has some swapped")
    engine.model.refuse_to_time_faults()
    window = min(DEFAULT_WINDOW, engine.context)
    windows_of(unseen, engine.tokenizer, window, 1, "held-out text")
    imatrix_ids = windows_of(seen, engine.tokenizer, window, DEFAULT_WINDOWS, "text to search on")
    if unseen.strip() in seen:
        raise BankmlError("the held-out text is also in the text to search on, so it would check nothing")
    if is_quantised(engine):
        log.warning("%s is already quantised; start from F16 or BF16", engine.name)
    trial_ids = windows_of(seen, engine.tokenizer, min(trials.DEFAULT_WINDOW, window), windows)
    request = Request(budget, rate, candidates, given, dataset_name(text), imatrix_ids, trial_ids, progress)
    with quiet_unless(progress):
        found = search(engine, request)
        searched, original = time.perf_counter(), Source.of(engine.file)
        engines = {MIXED: engine.with_formats(found.recipe, imatrix=found.imatrix)}
        nbytes = {MIXED: engines[MIXED].file.nbytes}
        if rivals is None:
            rivals = _nearest(original, found.imatrix, nbytes[MIXED], budget)
        for rival in rivals:
            engines[str(rival)] = engine.with_formats(rival, imatrix=found.imatrix)
            nbytes[str(rival)] = layout_bytes(original, original.layout(rival, (), found.imatrix))
    sides = {label: side_of(label, own, engine) for label, own in engines.items()}
    timings = time_decoding(
        sides | ({CONTROL: found.times.control} if found.times else {}), engine.threads, progress
    )
    return Mixed(
        engine=engines[MIXED],
        found=found,
        tokens_per_s=rate,
        scores=quality(
            engine, engines, unseen, window=window, windows=check_windows, paths=PREFILL, progress=progress
        ),
        timings=timings,
        nbytes=nbytes,
        machine=machine.describe_machine(),
        reference_is_quantised=is_quantised(engine),
        is_unchanged=all(engine.file.tensors[name].format == own for name, own in found.recipe.items()),
        imatrix_was_given=given is not None,
        search_seconds=searched - start,
        check_seconds=time.perf_counter() - searched,
    )


def rivals_named(against: FormatChoice) -> Sequence[Format | str]:
    listed = [against] if isinstance(against, str | Format) or not isinstance(against, Sequence) else against
    if len(listed) > MAX_RIVALS:
        raise BankmlError(f"against lists {len(listed)}, and the most is {MAX_RIVALS}")
    with errors_as("against", BankmlError):
        return list(dict.fromkeys(map(target_named, listed)))


def _nearest(source: Source, imatrix: Imatrix, nbytes: int, budget: int | str | None) -> list[str]:
    """The mixture that is nearest in size, and its two neighbours."""
    sizes: dict[str, int] = {}
    for name in _MIXTURES:
        sizes[name] = layout_bytes(source, source.layout(name, (), imatrix))
        if sum(size < nbytes for size in sizes.values()) == 2:  # the smallest take seconds even to plan
            break
    names = list(sizes)
    at = names.index(min(names, key=lambda name: abs(sizes[name] - nbytes)))
    return list(
        dict.fromkeys([*names[max(0, at - 1) : at + 2], *([budget] if isinstance(budget, str) else [])])
    )
