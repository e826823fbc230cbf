"""How to tell that bankml wrote a page, a table or a plot."""

import re
import struct
from pathlib import Path

from bankml.outputs import Kind, text_in, text_kind

_HEAD_BYTES = 1 << 16
# The provenance table comes last, so Markdown that goes on after it has someone's notes.
_PROVENANCE_AT_THE_END = re.compile(r"\n\| (K|bankml's k)ernel source sha256 \|.*\n(\|.*\n?)*\s*\Z")
_ONLY_FAILURES = re.compile(r".*\n\n> \*\*.* gets no speed\..*\n(\n> \*\*.*\n)*\s*\Z")
# 1,440 pixels wide, in 8-bit RGBA at 300 to the inch (150 in 0.1.0), and with no text, such as matplotlib's
# name, between.
_PLOT_START = re.compile(
    re.escape(b"\x89PNG\r\n\x1a\n" + struct.pack(">I4sI", 13, b"IHDR", 1440))
    + b".{4}\x08\x06.{7}"
    + b"(%b)" % b"|".join(re.escape(struct.pack(">I4sII", 9, b"pHYs", n, n)) for n in (11811, 5906))
    + b".{9}IDAT",
    re.DOTALL,
)


def markdown_kind(title: str) -> Kind:
    """`title` is a regular expression for the start of the document's title."""

    def recognises(path: Path) -> object:
        text = text_in(path)
        ending = _PROVENANCE_AT_THE_END.search(text) or _ONLY_FAILURES.match(text)
        return re.match(f"# {title}", text) and ending

    return Kind("report", recognises)


def _is_plot(path: Path) -> object:
    with path.open("rb") as file:
        return _PLOT_START.match(file.read(_HEAD_BYTES))


PAGE = text_kind("report", r'(?s)<!doctype html>\n.*\n</style>\n<div class="bankml ', _HEAD_BYTES)
PLOT = Kind("plot", _is_plot)
RUN_TABLE = text_kind("benchmark's table", r"(.*,)?model,synthetic\n(\Z|.*,(True|False)\n)", _HEAD_BYTES)
RACE_SAMPLES = text_kind("race's table", r"race,section,threads,.*,ns\n|\n\Z", _HEAD_BYTES)
