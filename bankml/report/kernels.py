"""The sections on what ran, whether it was right, and which tensors were left out."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict

import pandas as pd

from bankml.bench import records
from bankml.bench.records import DECODE, RunRecord
from bankml.report import rates
from bankml.report.document import Block, Folded, Heading, Paragraph
from bankml.report.frames import Headers, table_of
from bankml.report.tables import THREADS_COLUMN, agreement_columns
from bankml.report.wording import size


def ceiling(record: RunRecord) -> pd.DataFrame:
    """Each kernel on weights that stay in cache: its speed if memory cost nothing."""
    return pd.DataFrame(
        {
            "threads": race.threads,
            "contender": entry.label,
            "format": format,
            "kernel": kernel,
            "bytes": race.nbytes,
            "gb_per_s": rates.ceiling_rate(record, race, entry) / 1e9,
            "ns_per_block": race.nbytes / race.blocks / rates.ceiling_rate(record, race, entry) * 1e9,
        }
        for race in record.section(records.CEILING)
        for entry in race.entries
        for format, kernel in entry.kernels.items()
    )


def bits(record: RunRecord) -> pd.DataFrame:
    """Agreement with ggml's outputs, for each format."""
    groups = defaultdict(list)
    # Wrong contenders are here too: this is the evidence against them.
    for race in (race for name in (DECODE, records.PREFILL) for race in record.races if race.section == name):
        for entry in race.entries:
            for index, agreement in zip(race.matmuls, entry.agreement, strict=False):
                format = record.model.matmuls[index].format
                groups[race.section, race.threads, entry.label, format, entry.kernels[format]].append(
                    agreement
                )
    names = "section", "threads", "contender", "format", "kernel"
    return pd.DataFrame(
        dict(zip(names, key, strict=True)) | agreement_columns(each) for key, each in groups.items()
    )


def checks(record: RunRecord) -> pd.DataFrame:
    return pd.DataFrame(
        asdict(check) | {"failures": "; ".join(check.failures), "contenders": ", ".join(check.contenders)}
        for check in record.checks
    )


def left_out(record: RunRecord) -> pd.DataFrame:
    rows = [(tensor.name, tensor.nbytes, tensor.reason) for tensor in record.model.left_out]
    return pd.DataFrame(rows, columns=["tensor", "bytes", "reason"])


def blocks(record: RunRecord) -> Iterator[Block]:
    passed = sum(check.passed for check in record.checks)
    yield Heading("Kernels")
    yield Paragraph(f"Kernels that passed the conformance check: {passed} of {len(record.checks)}.")
    named = {"contender": ("Contender", "text"), "format": ("Format", "text"), "kernel": ("Kernel", "text")}
    if not (ceilings := ceiling(record)).empty:
        note = Paragraph("ggml's figure includes quantising activations for each small matrix, so it is low.")
        speeds = {"gb_per_s": ("In cache, GB/s", "figures"), "ns_per_block": ("ns a block", "figures")}
        table = table_of(ceilings, THREADS_COLUMN | named | speeds)
        yield Folded("Each kernel's best speed on weights that stay in cache", [note, table])
    if not (agreement := bits(record)).empty:
        counts = {
            "exact_rows": ("Bit-exact rows", "{:,}"),
            "compared_rows": ("of", "{:,}"),
            "worst_difference": ("Worst difference / RMS", "{:.1e}"),
        }
        table = table_of(agreement, THREADS_COLUMN | named | {"section": ("Section", "text")} | counts)
        yield Folded("Agreement with ggml, by format", [table])
    named = {"kernel": named["kernel"], "format": ("Format or op", "text")}
    outcome = {"passed": ("Passed", "text"), "cases": ("Cases", "{:,}"), "failures": ("Failures", "text")}
    yield Folded("Conformance checks", [table_of(checks(record), named | outcome)])


def left_out_blocks(record: RunRecord) -> Iterator[Block]:
    rows = left_out(record)
    if rows.empty:
        return
    groups = rows.groupby("reason", sort=False).agg(
        tensors=("tensor", "size"), bytes=("bytes", "sum"), example=("tensor", "first")
    )
    columns: Headers = {
        "reason": ("Why", "text"),
        "example": ("For example", "text"),
        "tensors": ("Tensors", "{:,}"),
        "size": ("Size", lambda row: size(row["bytes"])),
    }
    yield Folded("Tensors left out", [table_of(groups.reset_index(), columns)])
