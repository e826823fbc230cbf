"""What a benchmark was asked for, checked, and how much work that means for a given model."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any

from bankml.bench.records import (
    DECODE,
    DEPTH,
    END_TO_END_DECODE,
    END_TO_END_PREFILL,
    LADDER,
    PREFILL,
    TOKEN,
    Section,
)
from bankml.errors import BankmlError
from bankml.model.decoder import checked_kv
from bankml.text.checks import checked_count
from bankml.timing import Pace

END_TO_END, MATMULS = "end-to-end", "matmuls"
NEED_THE_ENGINE = END_TO_END, TOKEN, DEPTH
SECTIONS = *NEED_THE_ENGINE, MATMULS, LADDER
MAX_TOKENS, MAX_DEPTHS, MAX_ROUNDS = 2**20, 64, 100
PRECISION, MAX_SECONDS = 0.01, 86_400
PRECISE_SECONDS = 60  # the time limit of each race, when only a precision is asked for
RACE_SECONDS = 20  # for kernels from cells; more than a ladder gets, as it is where small changes are judged
# Models are small, medium or large by their weights, not by the clock, so that two runs do the same work.
_SIZE_LIMITS = 2.5e9, 5e9


@dataclass(frozen=True)
class Effort:
    budget_seconds: dict[Section, float]  # for each race; it runs its fewest rounds even if they take longer
    subset_weights: int  # prefill and the ladder stop taking layers here, however large the cache
    prefill_counts: slice  # which of the thread counts
    generic_weights: int  # how many weights the generic kernel multiplies in one pass
    limit_seconds: float  # a prompt or a peer gets too few rounds for an interval rather than take longer
    prompt: int
    decode: tuple[int, int, int]  # for a small, medium and large model
    depth: int


FULL = Effort(
    {END_TO_END_PREFILL: 20, END_TO_END_DECODE: 20, TOKEN: 4, DEPTH: 4, DECODE: 12, PREFILL: 6, LADDER: 6},
    subset_weights=2**30,
    prefill_counts=slice(None),
    generic_weights=2**25,
    limit_seconds=120,
    prompt=512,
    decode=(128, 32, 16),
    depth=4096,
)
QUICK = Effort(
    dict.fromkeys(FULL.budget_seconds, 0.0) | {TOKEN: 0.6, DECODE: 2},
    subset_weights=2**28,
    prefill_counts=slice(-1, None),
    generic_weights=2**23,
    limit_seconds=20,
    prompt=128,
    decode=(16, 8, 4),
    depth=1024,
)


@dataclass(frozen=True)
class Options:
    """None leaves the choice to the effort and the model's size."""

    sections: tuple[str, ...] = SECTIONS
    quick: bool = False
    prompt: int | None = None
    decode: int | None = None
    depths: tuple[int, ...] | None = None
    rounds: int | None = None
    precision: float | None = None
    seconds: float | None = None
    kv: str | None = None

    @property
    def effort(self) -> Effort:
        return QUICK if self.quick else FULL

    def pace(self, section: Section) -> Pace:
        if self.rounds:
            return Pace(rounds=self.rounds)
        seconds = self.seconds or (PRECISE_SECONDS if self.precision else self.effort.budget_seconds[section])
        cutoff = self.effort.limit_seconds if section == END_TO_END_PREFILL else math.inf
        return Pace(seconds, self.precision or PRECISION, cutoff_seconds=cutoff)


@dataclass(frozen=True)
class Lengths:
    """In tokens. The depths of a section that was not asked for are empty."""

    prompt: int
    decode: int
    token_depths: tuple[int, ...]
    sweep_depths: tuple[int, ...]
    sweep_tokens: int  # decoded in one pass at each depth
    context: int  # that holds any of these


def options_of(
    only: Any = None,
    quick: Any = False,
    prompt: Any = None,
    decode: Any = None,
    depth: Any = None,
    rounds: Any = None,
    precision: Any = None,
    seconds: Any = None,
    kv: Any = None,
) -> Options:
    if rounds is not None and (precision, seconds) != (None, None):
        raise BankmlError("rounds fixes a race's length, so it cannot go with precision or seconds")
    asked = [str(name).lower() for name in listed("only", only)] if only is not None else SECTIONS
    if unknown := [name for name in asked if name not in SECTIONS]:
        raise BankmlError(f"there is no section {unknown[0]!r}; the sections are {', '.join(SECTIONS)}")
    return Options(
        sections=tuple(name for name in SECTIONS if name in asked),
        quick=bool(quick),
        prompt=None if prompt is None else checked_count("prompt", prompt, 1, MAX_TOKENS),
        decode=None if decode is None else checked_count("decode", decode, 1, MAX_TOKENS),
        depths=None if depth is None else counts_of("depth", depth, 0, MAX_TOKENS, MAX_DEPTHS),
        rounds=None if rounds is None else checked_count("rounds", rounds, 1, MAX_ROUNDS),
        precision=None if precision is None else checked_share("precision", precision),
        seconds=None if seconds is None else checked_seconds(seconds),
        kv=None if kv is None else checked_kv(kv),
    )


def checked_share(name: str, value: Any) -> float:
    """From a number, or from text such as "0.01" or "1%"."""
    share = value
    if isinstance(value, str):
        with suppress(ValueError):
            share = float(value.strip().removesuffix("%")) / (100 if "%" in value else 1)
    if not _is_number(share) or not 0 < share < 0.5:
        raise BankmlError(f'{name} is a share over 0 and under 0.5, such as 0.01 or "1%", not {value!r}')
    return float(share)


def check_limit(below: Any) -> None:
    """Of a regression check."""
    if not _is_number(below) or not 0 < below <= 1:
        raise BankmlError(f"the limit is a ratio over 0 and at most 1, such as 0.95; not {below!r}")


def checked_seconds(seconds: Any, name: str = "seconds") -> float:
    if not _is_number(seconds) or not 0 < seconds <= MAX_SECONDS:
        raise BankmlError(f"{name} must be a number over 0 and up to {MAX_SECONDS:,}, not {seconds!r}")
    return float(seconds)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def listed(name: str, value: Any) -> list[Any]:
    values = list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    if not values:
        raise BankmlError(f"{name} is empty; give at least one")
    return values


def counts_of(name: str, value: Any, least: int, most: int, longest: int) -> tuple[int, ...]:
    """One number or several, distinct and in order."""
    counts = {checked_count(name, each, least, most) for each in listed(name, value)}
    if len(counts) > longest:
        raise BankmlError(f"{name} lists {len(counts)} numbers, and the most is {longest}")
    return tuple(sorted(counts))


def lengths_of(options: Options, weights: int, context: int) -> Lengths:
    """Defaults shrink to fit `context`. Lengths that were asked for do not."""
    effort, size = options.effort, sum(weights > limit for limit in _SIZE_LIMITS)
    prompt = options.prompt or max(1, min(effort.prompt, context // 2))
    decode = options.decode or max(1, min(effort.decode[size], context - prompt))
    sweep_tokens = min(context, 1 if size else 4)
    given = options.depths or (min(effort.depth, context - sweep_tokens),)
    sweep = given if len(given) > 1 else sorted({0, *(given[0] >> halvings for halvings in range(4))})
    sweep_depths = tuple(sweep) if DEPTH in options.sections else ()
    token_depths = (options.depths or (prompt,)) if TOKEN in options.sections else ()
    needed = max(
        (prompt + decode) * (END_TO_END in options.sections),
        max(token_depths, default=0) + 1,
        max(sweep_depths, default=0) + sweep_tokens * bool(sweep_depths),
    )
    if needed > context:
        raise BankmlError(
            f"this benchmark would hold {needed:,} tokens, and the model's context is {context:,}; "
            "ask for a smaller depth, prompt or decode, or pass an engine loaded with a larger `context`"
        )
    return Lengths(prompt, decode, token_depths, sweep_depths, sweep_tokens, needed)
