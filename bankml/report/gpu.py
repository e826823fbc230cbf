"""The part of a report that is about its GPU."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from bankml.bench.records import OURS, RunRecord
from bankml.bench.statistics import paired_ratio
from bankml.bench.validity import wrong_contenders
from bankml.report import rates
from bankml.report.document import Block, Heading, Paragraph
from bankml.report.frames import Headers, figures, table_of
from bankml.report.ratios import ratio_columns
from bankml.report.wording import size, with_interval

_STREAM: Headers = {
    "format": ("Format", "text"),
    "shader": ("Shader", "text"),
    "launches": ("Launches", "{:,}"),
    "size": ("Weights", lambda row: size(row["bytes"])),
    "ms": ("Median ms", "figures"),
    "gb_per_s": ("GB/s", "figures"),
    "share": ("Of its floor (95% interval)", lambda row: with_interval(row, "share_of_floor", "{:.0%}")),
}


def streams(record: RunRecord) -> pd.DataFrame:
    """Each shader on every row of the matrices: in one launch, and then with a launch for each."""
    if (gpu := record.gpu) is None:
        return pd.DataFrame()
    wrong = wrong_contenders(record)
    suspects = (e for race in record.races for e in race.entries if e.label in wrong and e.gpu_shares)
    unrated = {format for entry in suspects for format in entry.kernels}
    best = np.array(min(gpu.read_ns.values(), key=np.median))
    return pd.DataFrame(
        {
            "device": gpu.name,
            "software": gpu.software,
            "format": stream.format,
            "shader": stream.rung,
            "launches": launches,
            "bytes": stream.nbytes,
            "ms": np.median(ns) / 1e6,
            "gb_per_s": stream.nbytes / np.median(ns),
        }
        | ratio_columns(
            "share_of_floor",
            None if gpu.software else paired_ratio(best * stream.nbytes / gpu.read_bytes, ns),
        )
        for stream in gpu.streams
        if stream.format not in unrated
        for launches, ns in ((1, stream.together_ns), (stream.matmuls, stream.apart_ns))
    )


def shares(record: RunRecord) -> pd.DataFrame:
    """The part of each shape's rows that the GPU had, for a lone token."""
    rows = (
        (entry.label, (matmul := record.model.matmuls[index]).format, matmul.rows, matmul.cols, share)
        for race in record.rated_races
        if rates.best_floor(record, race)
        for entry in race.with_role(OURS)
        for index, share in zip(race.matmuls, entry.gpu_shares, strict=False)
    )
    frame = pd.DataFrame(rows, columns=["contender", "format", "rows", "cols", "share"])
    return frame.drop_duplicates(ignore_index=True)


def blocks(record: RunRecord) -> Iterator[Block]:
    if (gpu := record.gpu) is None:
        return
    yield Heading("GPU")
    if gpu.software:
        yield Paragraph(
            f"{gpu.name} is a software renderer: the CPU, imitating a GPU. It has no floor to meet."
        )
    else:
        yield Paragraph(
            f"{gpu.name} reads {size(gpu.read_bytes)} of its memory at {figures(rates.gpu_rate(gpu) / 1e9)} "
            "GB/s at best. Rows on it are held to that floor, and the others to the CPU's. One launch for "
            "all the matrices shows the shader alone. A model needs a launch and two transfers for each, and "
            "every other table charges them. Weights that fit the GPU's cache can beat its floor."
        )
        if not (rows := streams(record)).empty:
            yield table_of(rows, _STREAM)
    shape = {"format": ("Format", "text"), "rows": ("Rows", "{:,}"), "cols": ("Columns", "{:,}")}
    columns = {"contender": ("Contender", "text")} | shape | {"share": ("Rows on the GPU", "{:.0%}")}
    if not (split := shares(record)).empty:
        yield table_of(split, columns)
