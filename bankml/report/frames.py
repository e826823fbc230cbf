"""DataFrames as report tables and as CSV files."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pandas as pd

from bankml.report.document import Table, printable

Row = dict[Any, Any]
Style = str | Callable[[Row], str | None]
Headers = dict[str, tuple[str, Style]]

ENDS = "", "_low", "_high"  # of the columns that hold a figure and its interval
# A spreadsheet that splits on semicolons starts a new cell after one, even inside these quotes.
_FORMULA_START = re.compile(r"(^|[;,])(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")


def figures(value: float) -> str:
    """Three significant figures or a whole number, and never an exponent."""
    exponent = int(f"{value:.2e}".partition("e")[2] or 0)
    return f"{value:,.{max(0, 2 - exponent)}f}"


def share(value: float) -> str:
    """Of a floor or a roof. Whatever passes one has shown only that the limit was not found."""
    return "100%+" if round(value, 2) > 1 else f"{value:.0%}"


def interval_columns(name: str, values: Iterable[float]) -> dict[str, float]:
    """From a figure, and the low and the high end of its interval."""
    return {name + end: value for end, value in zip(ENDS, values, strict=True)}


def table_of(frame: pd.DataFrame, columns: Mapping[str, tuple[str, Style]]) -> Table:
    """`columns` maps a column to its header and its style; one with no values is dropped.

    A style is "text", "figures", "share" (of a limit), "aligned" (text that lines up like a number), a
    format such as "{:.0%}", or a function that makes an aligned cell from the whole row.
    The first column names a row, together with the contender if that is the second.
    """
    rows = frame.to_dict("records")
    shown = {
        name: (header, style)
        for name, (header, style) in columns.items()
        if any(_cell(row, name, style) is not None for row in rows)
    }
    cells = [[_cell(row, name, style) or "" for name, (_, style) in shown.items()] for row in rows]
    numeric = [style != "text" for _, style in shown.values()]
    keys = 2 if list(shown)[1:2] == ["contender"] else 1
    return Table([header for header, _ in shown.values()], cells, numeric, keys)


def estimates_table(rows: Iterable[Row], columns: Mapping[str, tuple[str, Style]]) -> Table:
    """As `table_of`, but every column stays, and one with a `_low` and a `_high` has them in brackets."""
    cells = [[_cell(row, name, style, ENDS) or "" for name, (_, style) in columns.items()] for row in rows]
    numeric = [style != "text" for _, style in columns.values()]
    return Table([header for header, _ in columns.values()], cells, numeric, keys=numeric.count(False))


def _cell(row: Row, name: str, style: Style, ends: Iterable[str] = ("",)) -> str | None:
    if callable(style):
        return style(row)
    if pd.isna(row.get(name)):
        return None
    figure, *interval = (styled(row[name + end], style) for end in ends if name + end in row)
    return f"{figure} [{', '.join(interval)}]" if interval else figure


def styled(value: Any, style: str) -> str:
    if style in ("text", "aligned"):
        return str(value)
    if style == "share":
        return share(value)
    return figures(value) if style == "figures" else style.format(value)


def to_csv(frame: pd.DataFrame) -> bytes:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    safe = frame.copy()
    for name in frame.select_dtypes(exclude=["number", "bool"]):
        safe[name] = frame[name].map(
            lambda v: _FORMULA_START.sub(r"\1'", printable(v)) if isinstance(v, str) else v
        )
    return safe.to_csv(index=False, lineterminator="\n").encode()
