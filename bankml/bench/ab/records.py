"""What `bankml ab` returns and ab.json stores: each build's facts, the checks, and the raw samples."""

from dataclasses import dataclass
from typing import Annotated, Final, Literal

from pydantic import Field

from bankml.bench.records import Conditions, Count, Entry, Machine, Peak, Positive, Real, Samples, Software
from bankml.errors import BankmlError
from bankml.parsing import parse_versioned
from bankml.reference.foreign.facts import Facts

AB_VERSION = 1
AB: Final = "ab"
BEFORE, AFTER = "BEFORE", "AFTER"
WHOLE = "whole model"


@dataclass(frozen=True)
class Model:
    name: str
    sha256: str
    synthetic: bool
    formats: tuple[str, ...]  # of a token's matmuls, the one with the most bytes first
    token_bytes: Positive


@dataclass(frozen=True)
class TypeCheck:
    """One type's products against float64. The dictionaries are by build."""

    format: str
    products: Positive  # of each build
    same_products: Count | None  # that have the same bits; None unless both multiplied the same weights
    paths: dict[str, tuple[str, ...]]
    failures: dict[str, tuple[str, ...]]  # of those that have any
    loose: bool = False  # errors the size of rounding to 8 bits were allowed

    @property
    def same_bits(self) -> bool | None:
        return None if self.same_products is None else self.same_products == self.products

    @property
    def is_inherited(self) -> bool:
        """Both are wrong in just the same way, so the change is not to blame."""
        return len(self.failures) == 2 and bool(self.same_bits)


@dataclass(frozen=True)
class Divergence:
    """AFTER's logits against BEFORE's, through one path. The tuples have a value for each token."""

    path: Literal["prefill", "decode"]
    same_bits: bool
    kl: tuple[Real, ...]  # in nats; empty if a side's logits are not finite
    same_top: tuple[bool, ...]


@dataclass(frozen=True)
class Difference:
    """The first tensor whose bits differ."""

    path: Literal["prefill", "decode"]
    name: str
    op: str
    relative: Real | None  # the RMS difference over BEFORE's RMS; None if they cannot be subtracted


@dataclass(frozen=True)
class ModelCheck:
    divergences: tuple[Divergence, ...]
    own_kl: tuple[Real, ...]  # of BEFORE from itself: what rounding alone does on this model
    first_difference: Difference | None
    disagreement: str | None  # why the logits are too far apart for both to be right


@dataclass(frozen=True)
class Part:
    """Matrices of one kind and shape, which are one slice of a race."""

    kind: str
    rows: Positive
    cols: Positive
    matrices: Positive  # that were timed
    timed_rows: Positive  # of each
    token_rows: Positive  # of all the matrices that a token meets; without a model, of one


@dataclass(frozen=True)
class Trial:
    """One race in one pair of processes."""

    ns: Annotated[dict[str, tuple[Samples, ...]], Field(min_length=1)]  # by build, then part, then round
    conditions: Conditions
    floor: Entry  # the best read of the same rounds
    peak: Peak | None = None


@dataclass(frozen=True)
class Race:
    """Of one type's matmuls, or of the whole model, which has no `parts` and one series for each build."""

    format: str
    batch: Positive  # tokens at a time
    tokens: Positive  # in a pass
    parts: tuple[Part, ...]
    paths: dict[str, tuple[str, ...]]  # by build, then part
    trials: Annotated[tuple[Trial, ...], Field(min_length=1)]  # a small change is raced twice
    in_cache: bool = False


@dataclass(frozen=True)
class Loss:
    """Rows that a build could not give."""

    subject: str
    build: str
    reason: str
    is_failure: bool = True  # it crashed, hung or refused; otherwise it was never asked


@dataclass(frozen=True)
class AbRecord:
    kind: Literal["ab"]
    version: int
    created: str
    seconds: Real
    quick: bool
    threads: Positive
    invalid_reasons: tuple[str, ...]
    machine: Machine
    software: Software
    builds: dict[str, Facts]
    model: Model | None
    checks: tuple[TypeCheck, ...]
    model_check: ModelCheck | None
    races: tuple[Race, ...]
    losses: tuple[Loss, ...]


def parse_record(text: str, origin: str) -> AbRecord:
    record = parse_versioned(AbRecord, text, origin, "A/B run", AB_VERSION)
    named = (name for check in record.checks for name in (*check.paths, *check.failures))
    if list(record.builds) != [BEFORE, AFTER] or not record.builds.keys() >= set(named):
        raise BankmlError(f"{origin} is damaged: its builds are not {BEFORE} and {AFTER}")
    for number, race in enumerate(record.races):
        if not _is_consistent(race, record):
            raise BankmlError(f"{origin} is damaged: race {number} does not fit its builds or its parts")
    return record


def _is_consistent(race: Race, record: AbRecord) -> bool:
    facts = [record.builds.get(name) for name in race.paths]
    return (
        all(each and (race.format == WHOLE or each.type_named(race.format)) for each in facts)
        and (race.format == WHOLE) != bool(race.parts)
        and all(len(paths) == len(race.parts) for paths in race.paths.values())
        and all(
            trial.ns.keys() == race.paths.keys()
            and {len(parts) for parts in trial.ns.values()} == {len(race.parts) or 1}
            and len({len(rounds) for parts in trial.ns.values() for rounds in parts}) == 1
            for trial in race.trials
        )
    )
