"""The rows of an A/B run. Times are medians, and `speedup` is AFTER's speed over BEFORE's."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bankml.bench.ab.judging import seconds, speedup, verdict_of
from bankml.bench.ab.records import AFTER, BEFORE, WHOLE, AbRecord, Part, Race
from bankml.bench.statistics import Ratio
from bankml.report.rates import is_float
from bankml.report.ratios import ratio_columns
from bankml.report.wording import NOT_JUDGED

ALL = "all"  # as a kind: those of the type together
_OF_A_BUILD = "path", "ms", "tokens_per_s", "gb_per_s", "share_of_floor", "share_of_roof"
_COLUMNS = [
    *("format", "batch", "kind", "rows", "cols"),
    *ratio_columns("speedup", None),
    *("verdict", "valid", "trials", "rounds"),
    *(f"{build.lower()}_{name}" for build in (BEFORE, AFTER) for name in _OF_A_BUILD),
]


def table(record: AbRecord) -> pd.DataFrame:
    rows = [_row(record, race, part) for race in record.races for part in (None, *range(len(race.parts)))]
    return pd.DataFrame(rows, columns=_COLUMNS).astype({"rows": "Int64", "cols": "Int64"})


def matmul_speedup(record: AbRecord, batch: int = 1) -> Ratio | None:
    """Of a model's matmuls together, unless some were lost. Without one, the geometric mean over types."""
    races = [race for race in record.races if race.format != WHOLE and race.batch == batch]
    if not record.model:
        return speedup([race for race in races if len(race.paths) == 2], geometric=True)
    raced = {race.format for race in races}
    missing = {loss.subject for loss in record.losses} | {c.format for c in record.checks if c.failures}
    is_lost = any(
        missing & {format, f"{format}, batch {batch}"}
        for format in record.model.formats
        if format not in raced
    )
    return None if is_lost else speedup(races)


def judged(record: AbRecord, ratio: Ratio | None) -> dict[str, Any]:
    verdict = ratio and (NOT_JUDGED if record.invalid_reasons else verdict_of(ratio))
    return {**ratio_columns("speedup", ratio), "verdict": verdict, "valid": not record.invalid_reasons}


def same_bits(record: AbRecord) -> bool | None:
    """Over every product and logit that both builds computed; None if there was none."""
    found = [check.same_bits for check in record.checks if check.same_bits is not None]
    found += [each.same_bits for each in record.model_check.divergences] if record.model_check else []
    return all(found) if found else None


def _row(record: AbRecord, race: Race, part: int | None) -> dict[str, Any]:
    row: dict[str, Any] = {"format": race.format, "batch": race.batch, "kind": ALL}
    if part is not None:
        row |= {name: getattr(race.parts[part], name) for name in ("kind", "rows", "cols")}
    row |= judged(record, speedup([race], part))
    row |= {"trials": len(race.trials), "rounds": sum(len(next(iter(t.ns.values()))[0]) for t in race.trials)}
    chosen = slice(None) if part is None else slice(part, part + 1)
    for build, paths in race.paths.items():
        each = [seconds(race, trial, build)[chosen].sum(axis=0) for trial in race.trials]
        taken = float(np.median(np.concatenate(each)))
        own = {"path": " and ".join(dict.fromkeys(paths[chosen])) or None, "ms": 1e3 * taken}
        own |= dict(_limits(record, race, build, race.parts[chosen], taken))
        row |= {f"{build.lower()}_{name}": value for name, value in own.items()}
    return row


def _limits(
    record: AbRecord, race: Race, build: str, parts: Sequence[Part], taken: float
) -> Iterator[tuple[str, float]]:
    floor = np.mean([trial.floor.read_rate for trial in race.trials])
    if race.format == WHOLE:
        yield "tokens_per_s", race.tokens / taken
        if race.batch == 1 and record.model and not race.in_cache:
            yield "share_of_floor", race.tokens * record.model.token_bytes / floor / taken
    elif kind := record.builds[build].type_named(race.format):
        weights = sum(part.token_rows * part.cols for part in parts)
        nbytes = weights // kind.block_weights * kind.block_bytes
        yield "gb_per_s", nbytes / taken / 1e9
        if not race.in_cache:
            yield "share_of_floor", nbytes / floor / taken
        if (peak := race.trials[-1].peak) and not is_float(race.format):
            yield (
                "share_of_roof",
                weights * race.batch * 1e-9 * np.median(peak.pass_ns) / peak.products / taken,
            )
