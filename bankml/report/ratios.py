"""Who is set against whom, and any two contenders' ratio. Each is paired by round."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bankml.bench import records
from bankml.bench.records import FLOOR, GGML, LADDER, OURS, Entry, Race, RunRecord
from bankml.bench.statistics import Ratio, paired_ratio
from bankml.bench.validity import wrong_contenders
from bankml.errors import BankmlError
from bankml.matmul.rungs import SETS
from bankml.report import rates
from bankml.report.frames import interval_columns
from bankml.report.wording import NOT_JUDGED, ratio_cell

_DEFAULT_SET = "fast"
# What each name asks for: the first group of sections in which both ran. A group's sections time like work.
_GROUPS: dict[str, tuple[tuple[str, ...], ...]] = {
    "decode": ((records.END_TO_END_DECODE, records.DEPTH, records.TOKEN), (records.DECODE,), (LADDER,)),
    "prefill": ((records.END_TO_END_PREFILL,), (records.PREFILL,)),
    **{name: ((name,),) for name in (records.END_TO_END_DECODE, records.END_TO_END_PREFILL)},
    **{name: ((name,),) for name in (records.DEPTH, records.TOKEN, LADDER)},
    "decode matmuls": ((records.DECODE,),),
    "prefill matmuls": ((records.PREFILL,),),
}
_SECTIONS = [name for work in ("decode", "prefill") for group in _GROUPS[work] for name in group]


def ratio_columns(name: str, ratio: Ratio | None) -> dict[str, float]:
    return interval_columns(name, (ratio.median, ratio.low, ratio.high) if ratio else (np.nan,) * 3)


def in_words(ratio: Ratio | None, valid: bool = True) -> str | None:
    return ratio_cell(ratio_columns("speedup", ratio) | {"valid": valid})


def between(record: RunRecord, race: Race, a: Entry, b: Entry | None) -> Ratio | None:
    """The speed of `a` over `b`. A software renderer has none."""
    if b is None or rates.on_software(record, a, b):
        return None
    rounds = min(len(a.pass_ns), len(b.pass_ns))  # a peer may have stopped early
    return paired_ratio(*(rates.pass_seconds(record, race, side)[:rounds] for side in (b, a)))


def of_parts(theirs: ArrayLike | None, ours: ArrayLike) -> Ratio | None:
    """A part can be too short for the clock."""
    return paired_ratio(theirs, ours) if theirs is not None and np.all(theirs) and np.all(ours) else None


def users_contenders(record: RunRecord) -> set[str]:
    """The labels of those that run a kernel that a user wrote."""
    theirs = {(check.format, check.kernel) for check in record.checks if check.sha256}
    return {
        entry.label
        for race in record.races
        for entry in race.with_role(OURS)
        for kind, names in entry.kernels.items()
        for name in (names, *names.split(" and "))
        # A user may keep the name of the kernel that they copied, which a set or a renamed rung then shares.
        if (kind, name) in theirs
        and (entry.label == name or not (entry.label in SETS or _is_renamed_rung(entry, race, name)))
    }


def _is_renamed_rung(entry: Entry, race: Race, name: str) -> bool:
    return race.section == LADDER and bool(re.fullmatch(rf"{re.escape(name)} \(\d+\)", entry.label))


def rivals(record: RunRecord, race: Race, entry: Entry) -> dict[str, Entry | None]:
    """By column: the baseline, and for anything but bankml's own sets, what bankml would have run."""
    if entry.role == GGML or rates.on_software(record, entry):
        return {"speedup": None, "over_shipped": None}
    users = users_contenders(record)
    others = [e for e in race.with_role(OURS) if e.label not in users and not any(e.gpu_shares)]
    shipped = next((e for e in others if e.label == _DEFAULT_SET), None)
    if entry.label in users:
        shipped = shipped or min(others, key=lambda e: rates.median_seconds(record, race, e), default=None)
    elif entry.label not in record.builds and (entry.label in SETS or entry.role != OURS):
        shipped = None
    return {"speedup": next(iter(race.with_role(GGML)), None), "over_shipped": shipped}


def columns(record: RunRecord, race: Race, entry: Entry) -> dict[str, Any]:
    against = rivals(record, race, entry)
    return as_columns(record, against, {name: between(record, race, entry, e) for name, e in against.items()})


def as_columns(
    record: RunRecord, against: Mapping[str, Entry | None], found: Mapping[str, Ratio | None]
) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for name, ratio in found.items():
        row |= ratio_columns(name, ratio)
        if name == "speedup":
            row["verdict"] = ratio and (NOT_JUDGED if record.invalid_reasons else ratio.verdict)
    shipped = against["over_shipped"]
    return row | {"shipped": shipped and shipped.label, "valid": not record.invalid_reasons}


def check_names(names: Collection[object], known: Collection[str], wrong: Mapping[str, str]) -> None:
    for name in names:
        if isinstance(name, str) and name in wrong:
            raise BankmlError(f"{name!r} is wrong, so it has no speed: {wrong[name]}")
        if not isinstance(name, str) or name not in known:
            others = f"the contenders are {', '.join(map(repr, known))}" if known else "nothing has a speed"
            raise BankmlError(f"there is no contender {name!r}; {others}")


def of_run(
    record: RunRecord, a: str, b: str, section: str | None, threads: int | None, depth: int | None
) -> Ratio:
    every = [
        (race, {entry.label: entry for entry in race.entries if entry.role != FLOOR})
        for name in _SECTIONS
        for race in record.section(name)
    ]
    check_names((a, b), dict.fromkeys(name for _, own in every for name in own), wrong_contenders(record))
    met = [(race, own[a], own[b]) for race, own in every if a in own and b in own]
    if not met:
        raise BankmlError(f"{a!r} and {b!r} were never in the same race, so their rounds cannot be paired")
    ran = {race.section for race, _, _ in met}
    groups = {
        name: found for name, own in _GROUPS.items() if (found := next(filter(ran.intersection, own), ()))
    }
    if (section := section or next(iter(groups))) not in list(groups):
        raise BankmlError(f"{a!r} and {b!r} did not meet in {section!r}, only {', '.join(map(repr, groups))}")
    met = [each for each in met if each[0].section in groups[section]]
    for field, wanted in ("threads", threads), ("depth", depth):
        there = dict.fromkeys(getattr(race, field) for race, _, _ in met)
        if wanted is not None and wanted not in list(there):
            raise BankmlError(
                f"in {met[0][0].section!r}, {a!r} and {b!r} did not meet with {field}={wanted!r}, "
                f"only {', '.join(map(repr, there))}"
            )
        met = [each for each in met if wanted is None or getattr(each[0], field) == wanted]
    met = [each for each in met if each[0].section == met[0][0].section]
    most, rated = max(race.threads for race, _, _ in met), []
    for race, first, second in (each for each in met if each[0].threads == most):
        if len({race.depth if entry.depth is None else entry.depth for entry in (first, second)}) > 1:
            raise BankmlError(f"{a!r} and {b!r} did unlike work, as a peer decoded from an empty cache")
        if (ratio := between(record, race, first, second)) is None:
            raise BankmlError("a kernel that ran on a software renderer has no speed")
        rated.append(ratio)
    return min(rated, key=lambda ratio: ratio.median)
