"""Finds the mix with the least KL divergence within a budget.

One trial of each matrix, in a format near the budget, says how much its errors matter. Its output error in
every other format scales that. The divergences of separate matrices nearly add up, which makes it a knapsack.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bankml.engine import Engine
from bankml.errors import BankmlError
from bankml.gguf import Format
from bankml.gguf.importance import Imatrix
from bankml.hub.requantising import Source
from bankml.progress import Bar
from bankml.quantising.activations import collect, placeholder
from bankml.quantising.allocation import Budget, allocate, frontier, total
from bankml.quantising.budgets import Options, layout_bytes, size_budget, speed_budget
from bankml.quantising.journal import Journal
from bankml.quantising.output_errors import OutputErrors
from bankml.quantising.speeds import KernelTimes, time_kernels
from bankml.quantising.trials import Trials

DEFAULT_FORMATS = (
    *("IQ2_XXS", "IQ2_XS", "IQ2_S", "Q2_K", "IQ3_XXS", "IQ3_S", "Q3_K", "IQ4_XS", "IQ4_NL", "Q4_0"),
    *("Q4_K", "Q4_1", "Q5_0", "Q5_K", "Q5_1", "Q6_K", "Q8_0"),
)
# A format that is this many bits under the budget has twenty times its error, and is slow to quantise to.
_BITS_BELOW = 2.1
_LEAST_TOTAL = 0.01  # of the mean. A token that nothing moves has only rounding to say.


@dataclass(frozen=True, eq=False)
class Request:
    size: int | str | None
    tokens_per_s: float | None
    formats: list[Format]
    imatrix: Imatrix | None
    dataset: str
    imatrix_ids: np.ndarray
    trial_ids: np.ndarray
    progress: bool


@dataclass(frozen=True, eq=False)
class Found:
    recipe: dict[str, Format]
    losses: dict[str, float]  # each matrix's predicted KL divergence
    imatrix: Imatrix
    size: int | None  # the budget, in bytes
    by_size: np.ndarray  # predicted rows of (the file's bytes, KL divergence)
    by_speed: np.ndarray | None  # and of (tokens/s, KL divergence)
    times: KernelTimes | None
    predicted_seconds: float | None
    reused: int


def search(engine: Engine, request: Request) -> Found:
    source, rate, progress = Source.of(engine.file), request.tokens_per_s, request.progress
    # Only its names and keys matter to a budget, so one that cannot be met is refused before any long work.
    expected = request.imatrix or placeholder(engine, request.imatrix_ids, request.dataset, output=True)
    options = Options.of(engine, request.formats, set(expected))
    size, fixed = request.size, options.fixed_bytes(source, expected)
    if isinstance(size, str):
        size = layout_bytes(source, source.layout(size, (), expected))
    by_bytes = size_budget(options, size, fixed) if size else None

    def budgets_now() -> tuple[list[Budget], KernelTimes | None]:
        times = time_kernels(engine, options.in_use(), progress) if rate else None
        by_time = speed_budget(options, rate, times, by_bytes) if rate and times else None
        return [budget for budget in (by_bytes, by_time) if budget], times

    options, tried = _narrowed(options, budgets_now()[0])
    imatrix = request.imatrix or _collected(engine, request, expected)
    trials = Trials(engine, request.trial_ids, imatrix)
    losses = _losses(options, tried, trials, OutputErrors(engine, request.trial_ids, imatrix), progress)
    budgets, times = budgets_now()  # again, as minutes have passed, and the check comes next
    if (choice := allocate(losses, budgets)) is None:
        raise BankmlError("the solver found no mix within both budgets; loosen one of them")
    recipe = options.recipe(choice)
    return Found(
        recipe=recipe,
        losses=dict(zip(recipe, losses[np.arange(len(choice)), choice].tolist(), strict=True)),
        imatrix=imatrix,
        size=size,
        by_size=frontier(losses, options.nbytes) + np.array([fixed, 0]),
        by_speed=_by_speed(losses, options, times) if times else None,
        times=times,
        predicted_seconds=total(options.seconds(times), choice) + times.rest if times else None,
        reused=trials.journal.reused,
    )


def _narrowed(options: Options, budgets: list[Budget]) -> tuple[Options, np.ndarray]:
    """The options that are worth their time, and each matrix's column for its trial."""
    bits = np.array([format.bits_per_weight for format in options.formats])
    is_own = np.array([[tensor.format == format for format in options.formats] for tensor in options.tensors])
    quantised = replace(
        options, allowed=options.allowed & ~(is_own & (options.allowed.sum(axis=1) > 1)[:, None])
    )
    uniform = [quantised.uniform(column) for column in range(len(bits))]
    fits = [choice for choice in uniform if all(each.spent(choice) <= each.most for each in budgets)]
    if not fits:
        return options, uniform[0]
    tried = fits[-1]
    return replace(options, allowed=options.allowed & (bits >= bits[tried][:, None] - _BITS_BELOW)), tried


def _collected(engine: Engine, request: Request, expected: Imatrix) -> Imatrix:
    def flat() -> np.ndarray:
        found = collect(engine, request.imatrix_ids, request.dataset, True, request.progress)
        return np.concatenate([own.ravel() for own in (*found.sums.values(), *found.counts.values())])

    joined = Journal(engine, request.imatrix_ids).entry(("imatrix",), flat)
    like = [*expected.sums.values(), *expected.counts.values()]
    pieces = np.split(joined, np.cumsum([own.size for own in like])[:-1])
    arrays = [piece.reshape(own.shape) for piece, own in zip(pieces, like, strict=True)]
    sums, counts = (
        dict(zip(expected, half, strict=True)) for half in (arrays[: len(expected)], arrays[len(expected) :])
    )
    return replace(expected, sums=sums, counts=counts)


def _losses(
    options: Options, tried: np.ndarray, trials: Trials, errors: OutputErrors, progress: bool
) -> np.ndarray:
    losses, kl = np.where(options.allowed, 0, np.inf), {}
    bar = Bar(options.tensors, "trying", unit="matrix", disable=not progress)
    for row, tensor in enumerate(bar):
        for column in np.flatnonzero(options.allowed[row]):
            if (format := options.formats[column]) != tensor.format:
                key = "error", *trials.key(tensor.name, format)
                losses[row, column] = trials.journal.entry(key, partial(errors.of, tensor, format))
        if losses[row, tried[row]]:
            kl[row] = trials.kl(tensor.name, options.formats[tried[row]])
    for row, mean in zip(kl, steady_means(np.array(list(kl.values()))) if kl else (), strict=True):
        losses[row, options.allowed[row]] *= mean / losses[row, tried[row]]
    return losses


def steady_means(kl: np.ndarray) -> np.ndarray:
    """For each row of (matrices, tokens), its share of the whole, with each token given about an equal say.

    A few tokens, such as those of a half-remembered poem, can make most of a short text's divergence. A plain
    mean would spend the budget on whichever matrices recall that poem.
    """
    totals = kl.sum(axis=0)
    if not totals.any():
        return np.zeros(len(kl))
    shares = kl @ (1 / (totals + _LEAST_TOTAL * totals.mean()))
    return np.asarray(shares * totals.mean() / shares.sum())


def _by_speed(losses: np.ndarray, options: Options, times: KernelTimes) -> np.ndarray:
    seconds, kl = frontier(losses, options.seconds(times)).T
    return np.stack([1 / (seconds + times.rest), kl], axis=1)
