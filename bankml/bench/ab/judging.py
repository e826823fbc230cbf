"""What the samples and the checks say: who is wrong, and how fast AFTER is against BEFORE."""

from collections.abc import Iterable, Sequence

import numpy as np

from bankml.bench.ab.records import AFTER, BEFORE, ModelCheck, Race, Trial, TypeCheck
from bankml.bench.statistics import Ratio, paired_ratio

# Two processes of one build differ by this much, from where their code and data lie.
LEVEL = 0.015
WITHIN_LEVEL = "level"
CHANGES = "slower", "faster"
_BEYOND_DOUBT = 1.1


def wrong_builds(checks: Iterable[TypeCheck], model_check: ModelCheck | None = None) -> dict[str, str]:
    """Why each build that is wrong gets no speed."""
    wrong: dict[str, str] = {}
    for check in (check for check in checks if not check.is_inherited):
        for build, failures in check.failures.items():
            wrong.setdefault(build, f"{check.format} is wrong: {failures[0]}")
    if model_check and model_check.disagreement:
        wrong.setdefault(AFTER, model_check.disagreement)
    return wrong


def seconds(race: Race, trial: Trial, build: str) -> np.ndarray:
    """(parts, rounds), scaled to all the matrices of each part."""
    scales = [part.token_rows / part.timed_rows / part.matrices for part in race.parts] or [1]
    return np.array(trial.ns[build]) * 1e-9 * np.array(scales)[:, None]


def speedup(races: Sequence[Race], part: int | None = None, geometric: bool = False) -> Ratio | None:
    """AFTER over BEFORE, for these races' work together or for one part of one; None if a build is missing.

    Where a race was run twice, the interval holds both runs' own, so a change must show in each.
    """
    if not races or any(len(race.paths) < 2 for race in races):
        return None

    def total(which: int, build: str) -> np.ndarray:
        each = [seconds(race, race.trials[which], build) for race in races]
        rounds = min(times.shape[1] for times in each)
        sums = np.array([(times.sum(axis=0) if part is None else times[part])[:rounds] for times in each])
        return np.exp(np.log(sums).mean(axis=0)) if geometric else sums.sum(axis=0)

    first, last = (paired_ratio(total(which, BEFORE), total(which, AFTER)) for which in (0, -1))
    ends = np.minimum(first.low, last.low), np.maximum(first.high, last.high)
    return Ratio(float(np.sqrt(first.median * last.median)), *map(float, ends))


def verdict_of(ratio: Ratio) -> str:
    return WITHIN_LEVEL if ratio.verdict in CHANGES and abs(ratio.median - 1) < LEVEL else ratio.verdict


def may_hide_a_change(race: Race) -> bool:
    """It shows none, but its median has moved, or its interval is too wide to rule out a large one."""
    if not (ratio := speedup([race])) or not ratio.low <= 1 <= ratio.high:
        return False
    return abs(ratio.median - 1) > LEVEL or max(ratio.high, 1 / ratio.low) > _BEYOND_DOUBT


def needs_a_second_trial(race: Race) -> bool:
    """One row in twenty seems to change by chance, and a run has hundreds."""
    ratios = filter(None, (speedup([race], part) for part in (None, *range(len(race.parts)))))
    return any(
        verdict_of(ratio) in CHANGES and ratio.low < _BEYOND_DOUBT and ratio.high > 1 / _BEYOND_DOUBT
        for ratio in ratios
    )
