"""How an A/B run names its builds, its rows and its ratios."""

from bankml.bench.ab.judging import WITHIN_LEVEL
from bankml.bench.ab.records import AFTER, BEFORE, WHOLE, AbRecord
from bankml.report.frames import Row
from bankml.report.wording import counted, ratio_cell, synthetic_label


def subject(record: AbRecord) -> str:
    if not (model := record.model):
        formats = [check.format for check in record.checks]
        types = ", ".join(formats) if 0 < len(formats) < 4 else counted(len(formats), "type")
        return f"{types} on synthetic weights"
    return model.name + synthetic_label(model.name, model.synthetic)


def batch_name(batch: int) -> str:
    return "Decode" if batch == 1 else f"Batch {batch}"


def row_name(row: Row) -> str:
    return f"{'the ' * (row['format'] == WHOLE)}{row['format']} at {batch_name(row['batch']).lower()}"


def change_cell(row: Row) -> str | None:
    return ratio_cell(row, instead=WITHIN_LEVEL if row["verdict"] == WITHIN_LEVEL else None)


def differing_flags(record: AbRecord) -> list[list[str]]:
    """Those that only BEFORE has, and those that only AFTER has. A back end such as BLAS counts as one."""
    old, new = ([*record.builds[name].flags, *record.builds[name].accelerators] for name in (BEFORE, AFTER))
    return [[flag for flag in own if flag not in other] for own, other in ((old, new), (new, old))]
