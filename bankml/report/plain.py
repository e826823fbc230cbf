"""A report as a terminal's text."""

from collections.abc import Iterable, Iterator

from bankml.report.document import Block, Bullets, Columns, Facts, Notice, Paragraph, Table, printable


def to_text(blocks: Iterable[Block]) -> str:
    lines = (line for block in blocks for line in _lines(block))
    return "\n".join(lines).replace("\n\n\n", "\n\n").strip("\n")


def _lines(block: Block) -> Iterator[str]:
    match block:
        case Paragraph(text):
            yield printable(text)
        case Notice():
            yield printable(str(block))
        case Bullets(items):
            yield from map(printable, items)
        case Facts(items):
            width = max(len(name) for name, _ in items) + 1
            yield from (printable(f"{name + ':':<{width}} {value}") for name, value in items)
        case Columns(blocks):
            yield from (line for inner in blocks for line in _lines(inner))
        case Table(headers, rows, numeric):
            cells = [[printable(text) for text in row] for row in (headers, *rows)]
            widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
            yield ""
            for row in cells:
                padded = zip(row, widths, numeric, strict=True)
                yield "  ".join(t.rjust(w) if right else t.ljust(w) for t, w, right in padded).rstrip()
            yield ""
