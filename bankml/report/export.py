"""Writes any report into a folder: as a page, as Markdown, and with the files that go beside them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from bankml import outputs
from bankml.outputs import Inputs, Kind, Output
from bankml.report.document import Document, to_html
from bankml.report.kinds import PAGE, markdown_kind
from bankml.report.markdown import to_markdown


@dataclass(frozen=True)
class ReportFiles:
    """The files of one kind of report."""

    stem: str  # of the page's name and the Markdown's
    title: str  # a regular expression for the start of the document's title
    beside: Mapping[str, Kind]  # by file name

    def outputs(self, folder: Path, kept: Collection[str] = ()) -> dict[str, Output]:
        """By file name. Those `kept` are inputs that already hold what would be written."""
        kinds = {**self.beside, f"{self.stem}.html": PAGE, f"{self.stem}.md": markdown_kind(self.title)}
        return {name: Output(folder / name, kind) for name, kind in kinds.items() if name not in kept}

    def check(self, folder: Path, inputs: Inputs = (), kept: Collection[str] = ()) -> None:
        outputs.check(self.outputs(folder, kept).values(), inputs)

    def write(self, folder: Path, document: Document, beside: Mapping[str, bytes]) -> Path:
        """All of them or none. Returns the page's path."""
        files, page = self.outputs(folder), f"{self.stem}.html"
        pages = {page: to_html(document).encode(), f"{self.stem}.md": to_markdown(document).encode()}
        outputs.write({files[name]: content for name, content in {**beside, **pages}.items()})
        return folder / page
