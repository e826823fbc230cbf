"""A report as a list of blocks, and its two renderings. Every string in a block is text, never markup."""

import base64
import html
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 2


@dataclass(frozen=True)
class Paragraph:
    text: str
    lead: bool = False  # part of the opening verdict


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


@dataclass(frozen=True)
class Picture:
    """Left out of Markdown, which has to survive being pasted. Give its figures in a Table too."""

    png: bytes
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


Block = Heading | Paragraph | Notice | Bullets | Table | Picture | Listing | Folded


@dataclass(frozen=True)
class Document:
    title: str
    blocks: Sequence[Block]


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
            return _tag(f"h{level}", text)
        case Paragraph(text, lead):
            return _tag("p", text, "lead" if lead else "")
        case Notice(title, text, severe):
            css_class = "notice severe" if severe else "notice"
            return f'<p class="{css_class}">{_tag("strong", title)} {_escaped(text)}</p>'
        case Bullets(items):
            return f"<ul>{''.join(_tag('li', item) for item in items)}</ul>"
        case Table(headers, rows, numeric):
            head = _html_row("th", headers, numeric)
            body = "\n".join(_html_row("td", row, numeric) for row in rows)
            return f'<div class="wide"><table><thead>{head}</thead><tbody>\n{body}\n</tbody></table></div>'
        case Picture(png, caption):
            source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
            image = f'<img alt="{_escaped(caption)}" src="{source}">'
            return f"<figure>{image}{_tag('figcaption', caption)}</figure>"
        case Listing(text):
            return "<pre>{}</pre>".format("\n".join(map(_escaped, text.expandtabs(4).split("\n"))))
        case Folded(title, blocks):
            return "\n".join(["<details>", _tag("summary", title), *map(_html_block, blocks), "</details>"])


def _html_row(cell: str, texts: Sequence[str], numeric: Sequence[bool]) -> str:
    cells = (_tag(cell, text, "number" if right else "") for text, right in zip(texts, numeric, strict=True))
    return f"<tr>{''.join(cells)}</tr>"


def to_markdown(document: Document) -> str:
    return "\n\n".join([f"# {markdown_text(document.title)}", *_markdown_blocks(document.blocks)]) + "\n"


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


def markdown_text(text: str) -> str:
    text = _MARKDOWN_SYNTAX.sub(r"\\\g<0>", printable(text).strip())
    text = re.sub(r"^(\d+)([.)](?: |$))", r"\1\\\2", text)  # would start a numbered list
    return html.escape(_HOST_SYNTAX.sub(rf"\g<0>{_WORD_JOINER}", text), quote=False)


def _markdown_blocks(blocks: Iterable[Block]) -> Iterator[str]:
    for block in blocks:
        match block:
            case Heading(text, level):
                yield f"{'#' * level} {markdown_text(text)}"
            case Paragraph(text):
                yield markdown_text(text)
            case Notice(title, text):
                yield f"> **{markdown_text(title)}** {markdown_text(text)}"
            case Bullets(items):
                yield "\n".join(f"- {markdown_text(item)}" for item in items)
            case Table(headers, rows, numeric):
                head, *body = ([markdown_text(text) for text in row] for row in (headers, *rows))
                rule = ["--:" if right else "---" for right in numeric]
                yield "\n".join(f"| {' | '.join(cells)} |" for cells in (head, rule, *body))
