"""An A/B run as a whole document."""

from collections.abc import Iterator
from functools import partial

import pandas as pd

from bankml.bench.ab.judging import CHANGES, LEVEL
from bankml.bench.ab.records import AFTER, BEFORE, WHOLE, AbRecord
from bankml.report import provenance
from bankml.report.ab import opening
from bankml.report.ab.plot import draw
from bankml.report.ab.tables import ALL
from bankml.report.ab.wording import change_cell, subject
from bankml.report.document import (
    Block,
    Bullets,
    Document,
    Folded,
    Heading,
    Paragraph,
    Picture,
    Table,
    contents_of,
)
from bankml.report.frames import Headers, Row, styled, table_of
from bankml.report.provenance import ABSENT
from bankml.report.tables import LIMIT_COLUMNS

TITLE = "bankml ab: "
_SHOWN_FAILURES = 3  # of one build in one type
_PAIRS = {"ms": ("ms", "figures"), **LIMIT_COLUMNS}
_METHOD = (
    "Each build runs in its own process, and they take turns in slices of milliseconds on the same weights "
    "and inputs. Weights lie in the buffer type that llama.cpp would choose, and stream from memory.",
    "Ratios are medians of paired rounds, so they can differ from the times' own, and have 95% intervals. "
    "A row that seems to change by under 10% is "
    "raced again in fresh processes, and its interval then holds both races' own. "
    f"A change under {LEVEL:.1%} is called level, as two processes of one build can differ by that.",
    "A time is for all the model's matrices of a kind, scaled from those timed; without a model, for one. "
    "The floor is the best plain read of as many bytes, and the roof is the peak rate of int8 products.",
)


def document(record: AbRecord, table: pd.DataFrame, with_plot: bool = True, whole: bool = True) -> Document:
    """Without `whole`, all but the first screen is folded away, for a notebook."""
    blocks = list(opening.blocks(record, table))
    if with_plot and (plot := draw(record, table)):
        blocks.append(Picture(plot.svg(), "Each type's kinds of tensor together."))
    body = [
        *_rightness(record),
        *_speeds(record, table),
        *provenance.provenance_blocks(list(_origins(record))),
    ]
    blocks += [contents_of(body), *body] if whole else [Folded("Every row", body)]
    return Document(TITLE + subject(record), blocks)


def _rightness(record: AbRecord) -> Iterator[Block]:
    yield Heading("Rightness")
    rows = [
        [
            check.format + " (to 8-bit rounding)" * check.loose,
            *(
                f"{'wrong' if build in check.failures else 'right'}: {', '.join(check.paths[build])}"
                if build in check.paths
                else "not checked"
                for build in record.builds
            ),
            "" if check.same_products is None else f"{check.same_products} of {check.products}",
        ]
        for check in record.checks
    ]
    failed = [number for number, check in enumerate(record.checks) if check.failures]
    yield Table(
        ["Against float64", BEFORE, AFTER, "Products with the same bits"],
        rows,
        [False] * 3 + [True],
        1,
        failed,
    )
    if failures := [
        f"{build}, {check.format}, {failure}"
        for check in record.checks
        for build, own in check.failures.items()
        for failure in own[:_SHOWN_FAILURES]
    ]:
        yield Bullets(failures)


def _speeds(record: AbRecord, table: pd.DataFrame) -> Iterator[Block]:
    if (rows := table[table["format"] != WHOLE]).empty:
        return
    kinds = rows[rows["kind"] != ALL]
    is_marked = rows["verdict"].isin(CHANGES) | rows["speedup"].isna()
    few = opening.shows_every_type(record, rows)
    is_open = kinds["format"].isin(rows["format"] if few else rows.loc[is_marked, "format"])
    if not few:
        yield Heading("By type")
        yield opening.by_type(record, rows)
    yield Heading("By kind of tensor")
    if is_open.any():
        yield Paragraph(f"Where a cell has two values, they are {BEFORE}'s and then {AFTER}'s.")
        yield _kinds(kinds[is_open])
    if not is_open.all():
        yield Paragraph("The types that did not change are in ab.html and speedups.csv.")
        yield Folded("The types that did not change", [_kinds(kinds[~is_open])])
    yield Heading("Method")
    yield Bullets(_METHOD)


def _kinds(rows: pd.DataFrame) -> Table:
    columns: Headers = {
        "tensor": ("Tensor", "text"),
        "batch": ("Batch", "{}"),
        "change": ("AFTER over BEFORE", change_cell),
        **{name: (header, partial(_pair, name, style)) for name, (header, style) in _PAIRS.items()},
        "path": ("Path", "text"),
        "shape": ("Shape", lambda row: f"{row['rows']}x{row['cols']}"),
    }
    paths = pd.Series([_pair("path", "text", row) for row in rows.to_dict("records")], rows.index)
    return table_of(rows.assign(tensor=rows["format"] + " " + rows["kind"], path=paths), columns)


def _pair(name: str, style: str, row: Row) -> str | None:
    values = (row[f"{build.lower()}_{name}"] for build in (BEFORE, AFTER))
    return " → ".join(dict.fromkeys(styled(v, style) for v in values if pd.notna(v))) or None


def _origins(record: AbRecord) -> Iterator[tuple[str, str]]:
    if model := record.model:
        yield "Model", subject(record)
        yield "Model sha256", model.sha256
    yield "Measured", f"{record.created}, in {record.seconds:.0f} s{', quick' * record.quick}"
    if record.races:
        yield provenance.validity_row(record.invalid_reasons)
    yield from provenance.machine_rows(record.machine)
    yield from provenance.build_rows(record.builds)
    yield "bankml", record.software.versions.get("bankml", ABSENT)
    yield "bankml's kernel source sha256", record.software.kernel_source_sha256
    yield from record.software.environment.items()
