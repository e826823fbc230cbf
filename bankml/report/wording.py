"""How a report says a size, a count or a comparison."""

from collections.abc import Iterable

import pandas as pd

from bankml.bench.records import RunRecord
from bankml.bench.statistics import TOO_FEW_ROUNDS
from bankml.bench.validity import uncompared
from bankml.report.frames import ENDS, Row, figures, styled

NO_DIFFERENCE, NOT_JUDGED = "no difference", "not judged"
_NARROW = 0.02  # two decimals would say little of such an interval


def size(nbytes: float) -> str:
    unit, scale = next((u, s) for u, s in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)) if nbytes >= s or u == "kB")
    return f"{figures(nbytes / scale)} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def times(ratio: float, sign: str = "x", decimals: int = 2) -> str:
    return f"{ratio:.{decimals}f}{sign}" if round(ratio, 3) >= 0.1 else f"{ratio:.2g}{sign}"


def span(values: Iterable[float], style: str = "figures") -> str:
    """One value, or the range of several."""
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(styled(end, style) for end in (ordered[0], ordered[-1])))


def with_interval(row: Row, name: str, style: str) -> str:
    figure, low, high = (styled(row[name + end], style) for end in ENDS)
    return figure if pd.isna(row[f"{name}_low"]) else f"{figure} ({low} to {high})"


def subject(record: RunRecord) -> str:
    model = record.model
    name = model.formats_name
    format = ("" if name.lower() in model.name.lower() else f" at {name}") + model.bits_text
    format += f", {model.kv} KV cache" * (model.kv != "F16")
    return f"{model.name}{format}{synthetic_label(model.name, model.synthetic)}"


def synthetic_label(name: str, synthetic: bool) -> str:
    """To follow a model's name, unless that says so already."""
    return " (synthetic)" if synthetic and "synthetic" not in name[:32].lower() else ""


def unverified(record: RunRecord) -> str:
    """A sentence to stand beside the whole model's speeds, with a space before it, or nothing."""
    labels = ", ".join(uncompared(record))
    return f" The logits of {labels} were not compared with llama.cpp's." if labels else ""


def ratio_cell(row: Row, ratio: str = "speedup", instead: str | None = None) -> str | None:
    """The row's column `ratio`, or a word `instead`, with its interval. Every ratio is said this way."""
    if pd.isna(row.get(ratio)):
        return None
    if pd.isna(row.get(f"{ratio}_low")):
        return f"{times(row[ratio])} ({TOO_FEW_ROUNDS})" if row["valid"] else NOT_JUDGED
    judged, interval = _ratio_words(*(row[ratio + end] for end in ENDS))
    return f"{(instead or judged) if row['valid'] else NOT_JUDGED} ({interval})"


def with_ratio(figure: str, row: Row) -> str:
    """For a plot, where the ratio's interval has no room."""
    if (cell := ratio_cell(row)) is None or not row["valid"]:
        return figure
    ends = [row[f"speedup{end}"] for end in ENDS]
    return f"{figure}, {cell if pd.isna(ends[1]) else _ratio_words(*ends)[0]}"


def _ratio_words(median: float, low: float, high: float) -> tuple[str, str]:
    level = low <= 1 <= high
    seems_level = not level and 1 in (round(low, 2), round(high, 2))
    decimals = 3 if seems_level or 0 < round(high - low, 4) < _NARROW else 2
    judged = NO_DIFFERENCE if level else times(median, "x", decimals)
    return judged, f"{times(low, '', decimals)} to {times(high, '', decimals)}"
