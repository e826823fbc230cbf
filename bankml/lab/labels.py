"""Names for the workbench's engines, which a benchmark calls "custom" unless they run a named set."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from bankml.bench.kernel_sets import CUSTOM, resolve_sets, unused_label
from bankml.bench.records import RunRecord
from bankml.engine import Engine
from bankml.model.choice import resolve_at


def named_by_kernels(record: RunRecord, engines: Sequence[Engine]) -> RunRecord:
    """Each of the `engines` that it measured is named by what sets it apart from the last, or from fast."""
    formats = list(dict.fromkeys(site.kind for site in engines[0].model.layers))
    names: dict[str, str] = {}
    for side, engine in zip(resolve_sets(engines, formats), engines, strict=True):
        if side.label.startswith(CUSTOM):
            names[side.label] = unused_label(_name(engine, engines[-1]), names.values())
    return _renamed(record, names)


def _name(engine: Engine, last: Engine) -> str:
    kernels = engine.model.kernels
    sites = [site for site in kernels if kernels[site] != last.model.kernels[site]]
    sites = sites or [site for site in kernels if kernels[site] != resolve_at(site, "fast")]
    return ", ".join(dict.fromkeys(f"{site.kind} {kernels[site].name}" for site in sites)) or CUSTOM


def _renamed(record: RunRecord, names: Mapping[str, str]) -> RunRecord:
    def new(label: str) -> str:
        return names.get(label, label)

    def reworded(reason: str) -> str:
        for old, name in names.items():
            reason = reason.replace(repr(old), repr(name))
        return reason

    return replace(
        record,
        races=tuple(
            replace(race, entries=tuple(replace(entry, label=new(entry.label)) for entry in race.entries))
            for race in record.races
        ),
        checks=tuple(replace(check, contenders=tuple(map(new, check.contenders))) for check in record.checks),
        skipped=tuple(replace(skipped, subject=new(skipped.subject)) for skipped in record.skipped),
        plans={new(label): plan for label, plan in record.plans.items()},
        invalid_reasons=tuple(map(reworded, record.invalid_reasons)),
    )
