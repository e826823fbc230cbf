"""A report as a list of blocks, and as a page. Every string in a block is text, never markup."""

import base64
import html
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from importlib.resources import files

_LONG_CELL = 40  # characters; text of more may break anywhere, as a hash must


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 2

    @property
    def anchor(self) -> str:
        """As GitHub makes one."""
        return re.sub(r"[^\w -]", "", self.text.lower()).replace(" ", "-")


@dataclass(frozen=True)
class Contents:
    headings: Sequence[Heading]


@dataclass(frozen=True)
class Facts:
    """Names, each with a value of a line or so."""

    items: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Paragraph:
    text: str
    lead: bool = False  # a conclusion


@dataclass(frozen=True)
class Notice:
    title: str
    text: str
    severe: bool = False

    def __str__(self) -> str:
        return f"{self.title} {self.text}"


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]


@dataclass(frozen=True)
class Table:
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[bool]  # for each column: align it right
    keys: int = 1  # the first one or two columns name a row, and stay in view as the rest scroll
    failed: Collection[int] = ()  # the rows to mark


@dataclass(frozen=True)
class Picture:
    """Left out of Markdown, which has to survive being pasted. Give its figures in a Table too."""

    svg: bytes
    caption: str


@dataclass(frozen=True)
class Listing:
    """Source code. It goes inside a Folded, as only a page shows it."""

    text: str


@dataclass(frozen=True)
class Folded:
    """Detail that a page shows on request, and that Markdown leaves out."""

    title: str
    blocks: Sequence["Block"]


@dataclass(frozen=True)
class Columns:
    """Side by side on a wide screen."""

    blocks: Sequence["Block"]


Block = (
    Heading | Contents | Facts | Paragraph | Notice | Bullets | Table | Picture | Listing | Folded | Columns
)


@dataclass(frozen=True)
class Document:
    title: str
    blocks: Sequence[Block]


def contents_of(blocks: Sequence[Block]) -> Contents:
    return Contents([block for block in blocks if isinstance(block, Heading) and block.level == 2])


def printable(text: str) -> str:
    """Spells out line breaks, terminal escapes and direction marks, which would otherwise act."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def to_html(document: Document) -> str:
    """A whole page that loads nothing and runs nothing."""
    return (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">\n"
        f"{_tag('title', document.title)}\n</head>\n<body>\n{to_html_fragment(document)}</body>\n</html>\n"
    )


def to_html_fragment(document: Document) -> str:
    """For a notebook. Its style reaches nothing outside it, and MathJax is told to leave it alone."""
    style = files("bankml.report").joinpath("report.css").read_text(encoding="utf-8")
    body = "\n".join([_tag("h1", document.title), *map(_html_block, document.blocks)])
    return f'<style>\n{style}</style>\n<div class="bankml tex2jax_ignore mathjax_ignore">\n{body}\n</div>\n'


def _escaped(text: str) -> str:
    return html.escape(printable(text))


def _tag(name: str, text: str, css_class: str = "") -> str:
    attribute = f' class="{css_class}"' if css_class else ""
    return f"<{name}{attribute}>{_escaped(text)}</{name}>"


def _html_block(block: Block) -> str:
    match block:
        case Heading(text, level):
            anchor = f' id="{block.anchor}"' * (level == 2)
            return f"<h{level}{anchor}>{_escaped(text)}</h{level}>"
        case Contents(headings):
            links = (f'<a href="#{heading.anchor}">{_escaped(heading.text)}</a>' for heading in headings)
            return f"<nav>{_tag('strong', 'Contents')} {' '.join(links)}</nav>"
        case Facts(items):
            return f"<dl>{''.join(_tag('dt', name) + _tag('dd', value) for name, value in items)}</dl>"
        case Paragraph(text, lead):
            return _tag("p", text, "lead" if lead else "")
        case Notice(title, text, severe):
            css_class = "notice severe" if severe else "notice"
            return f'<p class="{css_class}">{_tag("strong", title)} {_escaped(text)}</p>'
        case Bullets(items):
            return f"<ul>{''.join(_tag('li', item) for item in items)}</ul>"
        case Table():
            return _html_table(block)
        case Picture(svg, caption):
            # As an image, a drawing can run nothing, and its styles and ids stay its own.
            source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
            image = f'<img alt="{_escaped(caption)}" src="{source}">'
            return f"<figure>{image}{_tag('figcaption', caption)}</figure>"
        case Columns(blocks):
            return "\n".join(['<div class="columns">', *map(_html_block, blocks), "</div>"])
        case Listing(text):
            return "<pre>{}</pre>".format("\n".join(map(_escaped, text.expandtabs(4).split("\n"))))
        case Folded(title, blocks):
            return "\n".join(["<details>", _tag("summary", title), *map(_html_block, blocks), "</details>"])


def _html_table(table: Table) -> str:
    def row(cell: str, texts: Sequence[str], failed: bool = False) -> str:
        cells = (_html_cell(cell, *each) for each in zip(texts, table.numeric, strict=True))
        return ('<tr class="failed">' if failed else "<tr>") + "".join(cells) + "</tr>"

    keys = "one-key" if table.keys == 1 else "two-keys numbered" if table.numeric[0] else "two-keys"
    head = f"<thead>{row('th', table.headers)}</thead>"
    body = "\n".join(row("td", texts, number in table.failed) for number, texts in enumerate(table.rows))
    return f'<div class="wide"><table class="{keys}">{head}<tbody>\n{body}\n</tbody></table></div>'


def _html_cell(cell: str, text: str, numeric: bool) -> str:
    """On a phone, an interval goes under its figure."""
    figure, *interval = re.split(r" (?=[(\[])", text, maxsplit=1)
    if cell == "td" and numeric and interval:
        return f'<td class="number">{_escaped(figure)} {_tag("small", interval[0])}</td>'
    return _tag(cell, text, "number" if numeric else "long" * (len(text) > _LONG_CELL))
