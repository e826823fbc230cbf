"""How a report says a size, a count or a comparison."""

from typing import Any

import pandas as pd

from bankml.bench.records import GGML, RunRecord
from bankml.bench.statistics import TOO_FEW_ROUNDS
from bankml.bench.validity import uncompared
from bankml.report.frames import figures

Row = dict[Any, Any]


def size(nbytes: float) -> str:
    unit, scale = next((u, s) for u, s in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)) if nbytes >= s or u == "kB")
    return f"{figures(nbytes / scale)} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def times(ratio: float, sign: str = "x") -> str:
    return f"{ratio:.2f}{sign}" if ratio >= 0.1 else f"{ratio:.2g}{sign}"


def subject(record: RunRecord) -> str:
    model = record.model
    format = "" if model.main_format.lower() in model.name.lower() else f" at {model.main_format}"
    label = " (synthetic)" if model.synthetic and "synthetic" not in model.name[:32].lower() else ""
    return f"{model.name}{format}{label}"


def unverified(record: RunRecord) -> str:
    """A sentence to stand beside the whole model's speeds, with a space before it, or nothing."""
    labels = ", ".join(uncompared(record))
    return f" The logits of {labels} were not compared with llama.cpp's." if labels else ""


def against(row: Row, rival: str, ratio: str = "speedup") -> str:
    """The row's column `ratio`, with its interval, as part of a sentence."""
    median, low, high = (row[ratio + end] for end in ("", "_low", "_high"))
    if pd.isna(low):
        return f"{times(median)} the speed of {rival} ({counted(row['rounds'], 'round')}, so no interval)"
    interval = f"95% interval {times(low)} to {times(high)}"
    if low > 1:
        return f"{times(median)} as fast as {rival} ({interval})"
    if high < 1:
        return f"slower than {rival}, at {times(median)} its speed ({interval})"
    return f"level with {rival} (no difference; {interval})"


def best_baseline(rows: pd.DataFrame, ours: Row) -> str:
    """A sentence, with a space before it, if the baseline did this work faster on other threads.

    `rows` hold one piece of work at every thread count, and `ours` is the one that was just quoted.
    """
    baseline = rows[rows["role"] == GGML].sort_values("ms").to_dict("records")
    if not baseline or (best := baseline[0])["threads"] == ours["threads"]:
        return ""
    (own,) = rows[(rows["threads"] == best["threads"]) & (rows["contender"] == ours["contender"])].to_dict(
        "records"
    )
    name = best["contender"]
    return (
        f" {name} is at its best on {counted(best['threads'], 'thread')}, where the "
        f"{own['contender']} kernels are {against(own, name)}."
    )


def ratio_cell(row: Row, ratio: str = "speedup") -> str | None:
    """The same for a table."""
    median, low, high = (row[ratio + end] for end in ("", "_low", "_high"))
    if pd.isna(low):
        return None if pd.isna(median) else f"{times(median)} ({TOO_FEW_ROUNDS})"
    ends = " to ".join(times(end, "") for end in (low, high))
    return f"{'no difference' if low <= 1 <= high else times(median)} ({ends})"
