"""A report as Markdown that can be pasted into a pull request."""

import html
import re
from collections.abc import Iterable, Iterator

from bankml.report.document import (
    Block,
    Bullets,
    Columns,
    Contents,
    Document,
    Facts,
    Heading,
    Notice,
    Paragraph,
    Table,
    printable,
)

MAX_BYTES = 65_536  # GitHub's limit on a comment is so many characters, and none takes less than a byte
# The most rows of a table and characters of a text, to be tried in turn.
_LIMITS = ((MAX_BYTES, MAX_BYTES), (200, 2000), (100, 1000), (50, 500), (25, 300), (10, 200))
_LAST_TABLE_ROWS = 100  # it is the provenance, which is worth more than other detail
_LEFT_OUT = "More is left out here, to fit a pull request."
_MARKDOWN_SYNTAX = re.compile(
    r"""[\\`*\[\]|~$\#]
    | (?<![^\W_])_ | _(?![^\W_])      # an underscore inside a word, as in Q4_0, is inert
    | :(?=//) | (?<=www)\.            # would become a link
    | ^[-+=]                          # would start a list
    """,
    re.VERBOSE | re.IGNORECASE,
)
# Git hosts look for mentions, issue numbers and emoji after Markdown is parsed, so a backslash is no help.
_HOST_SYNTAX = re.compile(r"@|#(?=\d)|(?<!\d):(?=[\w+-]+:)")
_WORD_JOINER = "\u2060"


def to_markdown(document: Document) -> str:
    """One that is too long loses the ends of its tables and texts, and then blocks. Each cut is marked."""
    for rows, length in _LIMITS:
        parts = [f"# {_text(document.title, length)}", *_blocks(document.blocks[:-1], rows, length)]
        last = list(_blocks(document.blocks[-1:], max(rows, _LAST_TABLE_ROWS), length))
        if _size(*parts, *last) <= MAX_BYTES:
            return _joined(*parts, *last)
    last = last if _size(*last) <= MAX_BYTES // 2 else []
    room, kept = MAX_BYTES - _size(_LEFT_OUT, *last), []
    for part in parts:
        if (room := room - _size(part) - 1) < 0:
            break
        kept.append(part)
    return _joined(*kept, _LEFT_OUT, *last)


def _joined(*parts: str) -> str:
    return "\n\n".join(parts) + "\n"


def _size(*parts: str) -> int:
    return len(_joined(*parts).encode())


def _text(text: str, length: int) -> str:
    text = text if len(text) <= length else f"{text[:length]}…"
    text = _MARKDOWN_SYNTAX.sub(r"\\\g<0>", printable(text).strip())
    text = re.sub(r"^(\d+)([.)](?: |$))", r"\1\\\2", text)  # would start a numbered list
    return html.escape(_HOST_SYNTAX.sub(rf"\g<0>{_WORD_JOINER}", text), quote=False)


def _blocks(blocks: Iterable[Block], rows: int, length: int) -> Iterator[str]:
    def safe(text: str) -> str:
        return _text(text, length)

    for block in blocks:
        match block:
            case Heading(text, level):
                yield f"{'#' * level} {safe(text)}"
            case Contents(headings):
                yield "**Contents:** " + " · ".join(f"[{safe(h.text)}](#{h.anchor})" for h in headings)
            case Facts(items):
                yield "\n".join(f"- **{safe(name)}:** {safe(value)}" for name, value in items)
            case Paragraph(text):
                yield safe(text)
            case Notice(title, text):
                yield f"> **{safe(title)}** {safe(text)}"
            case Bullets(items):
                yield "\n".join(f"- {safe(item)}" for item in items)
            case Columns(inner):
                yield from _blocks(inner, rows, length)
            case Table():
                yield _table(block, rows, length)


def _table(table: Table, most: int, length: int) -> str:
    """Marked rows are the last to be left out."""
    every = range(len(table.rows))
    kept = sorted(sorted(every, key=lambda number: number not in table.failed)[:most])
    lines = [[_text(header, length) for header in table.headers]]
    lines.append(["--:" if right else "---" for right in table.numeric])
    for number in kept:
        cells = (_text(text, length) for text in table.rows[number])
        lines.append([f"**{cell}**" if cell and number in table.failed else cell for cell in cells])
    if rest := len(every) - len(kept):
        lines.append([f"{rest:,} more left out, to fit a pull request", *[""] * (len(table.headers) - 1)])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
