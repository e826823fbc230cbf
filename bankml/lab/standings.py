"""The result of a race or a sweep, as tables, a picture and a verdict for a pull request."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bankml.bench.records import DECODE, GGML, PREFILL
from bankml.bench.statistics import paired_ratio
from bankml.conformance.result import kind_of, named_with_code
from bankml.conformance.saving import SAVED_KERNEL
from bankml.errors import BankmlError
from bankml.lab.candidates import Candidate
from bankml.lab.sources import sources_of
from bankml.report import document, tables, verdict
from bankml.report.canvas import Plot
from bankml.report.document import Block, Document, Notice, Paragraph
from bankml.report.export import ReportFiles
from bankml.report.frames import to_csv
from bankml.report.kinds import RACE_SAMPLES
from bankml.report.wording import Row, against, counted, ratio_cell
from bankml_kernels.matmul.kernel import Kernel
from bankml_kernels.ops import OpKernel

_FILES = ReportFiles("race", r"\S+: ", {"samples.csv": RACE_SAMPLES})
_FAILURE_LENGTH = 400
RIVAL_COLUMNS = {
    "ggml": ("Against ggml (95%)", "aligned"),
    "shipped": ("Against the best shipped (95%)", "aligned"),
    "exact": ("ggml's bits", "aligned"),
}


@dataclass(frozen=True, repr=False)
class Standings(ABC):
    """`record` holds the raw samples. It is None if no kernel passed its check."""

    candidates: tuple[Candidate, ...]
    record: Any

    @property
    def passed(self) -> bool:
        """Whether every kernel that was entered is right."""
        return all(candidate.check.passed for candidate in self.candidates)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each section and contender. `speedup` is over ggml, and `lead` is over `rival`."""
        return self._rows.copy()

    @property
    def best(self) -> Kernel | OpKernel:
        """Of those entered, the one with the shortest median for a lone token."""
        if self.record is None:
            raise BankmlError("no kernel passed its check, so none is best")
        kernel: Kernel | OpKernel = self._by_label[self._own_rows(DECODE)[0]["contender"]].kernel
        return kernel

    @property
    def verdict(self) -> str:
        texts = (str(b) if isinstance(b, Notice) else b.text for b in self._opening())
        return "\n".join(map(document.printable, texts))

    @property
    def markdown(self) -> str:
        """For a pull request: the verdict, the tables, and what they were measured on."""
        return document.to_markdown(self._document(with_provenance=True))

    def plot(self) -> Plot:
        if self.record is None:
            raise BankmlError("no kernel passed its check, so nothing was timed")
        return self._plot()

    def export(self, folder: str | os.PathLike[str]) -> Path:
        """Writes race.md, race.html and every timed pass as samples.csv; returns the Markdown's path.

        Each kernel of yours, as it was raced, is in the page and in race_NAME.py.
        """
        folder, report = Path(folder).expanduser(), self._document(with_provenance=True)
        samples = self._samples() if self.record else pd.DataFrame()
        listings, modules = sources_of(self.candidates)
        files = replace(_FILES, beside={**_FILES.beside, **dict.fromkeys(modules, SAVED_KERNEL)})
        report = replace(report, blocks=[*report.blocks, *listings])
        return files.write(folder, report, {"samples.csv": to_csv(samples), **modules}).with_suffix(".md")

    def __repr__(self) -> str:
        return self.verdict

    def _repr_html_(self) -> str:
        return document.to_html_fragment(self._document(with_provenance=False))

    @abstractmethod
    def _measured(self) -> pd.DataFrame:
        """The table, without the leads and a sweep's parameters."""

    @abstractmethod
    def _seconds(self) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
        """For each race, decode first: its tokens, and each round's time for each of our contenders."""

    @abstractmethod
    def _sentences(self, row: Row, prompt: Row | None) -> Iterator[str]: ...

    @abstractmethod
    def _cautions(self) -> Iterator[Notice]: ...

    @abstractmethod
    def _plot(self) -> Plot: ...

    @abstractmethod
    def _details(self, with_provenance: bool) -> Iterator[Block]: ...

    @abstractmethod
    def _samples(self) -> pd.DataFrame: ...

    @cached_property
    def _rows(self) -> pd.DataFrame:
        if self.record is None:
            return pd.DataFrame()
        leads = pd.DataFrame(
            self._leads(), columns=["tokens", "contender", "rival", *tables.ratio_columns("lead", None)]
        )
        rows = self._measured().merge(leads, how="left", on=["tokens", "contender"])
        parameters = {candidate.label: candidate.parameters for candidate in self.candidates}
        swept = pd.DataFrame([parameters.get(label, {}) for label in rows["contender"]])
        clashes = {name: f"{name}_parameter" for name in swept if name in rows}
        return swept.rename(columns=clashes).join(rows)

    @property
    def _by_label(self) -> dict[str, Candidate]:
        return {candidate.label: candidate for candidate in self.candidates}

    @property
    def _is_sweep(self) -> bool:
        return bool(self.candidates[0].parameters)

    def _leads(self) -> Iterator[dict[str, Any]]:
        for tokens, seconds in self._seconds():
            shipped = [label for label in seconds if label not in self._by_label]
            rival = min(shipped, key=lambda label: np.median(seconds[label]), default=None)
            for label in seconds:
                lead = paired_ratio(seconds[rival], seconds[label]) if rival and label != rival else None
                yield {"tokens": tokens, "contender": label, "rival": rival} | tables.ratio_columns(
                    "lead", lead
                )

    def _own_rows(self, section: str) -> list[Row]:
        """The fastest first."""
        rows = self._rows
        own = rows[(rows["section"] == section) & rows["contender"].isin(list(self._by_label))]
        return own.sort_values("ms").to_dict("records")

    def _document(self, with_provenance: bool) -> Document:
        what = counted(len(self.candidates), "variant") if self._is_sweep else ", ".join(self._by_label)
        blocks = [*self._opening(), *(self._details(with_provenance) if self.record else ())]
        return Document(f"{kind_of(self.candidates[0].kernel)}: {what}", blocks)

    def _opening(self) -> Iterator[Notice | Paragraph]:
        yield from verdict.invalidity(self.record) if self.record else ()
        for candidate in self.candidates:
            if not candidate.check.passed:
                first, *others = candidate.check.failures
                problem = " ".join(first.split())[:_FAILURE_LENGTH]
                more = f" It has {counted(len(others), 'more failure')}." * bool(others)
                yield Notice(
                    f"{candidate.label} fails its check, and gets no speed.", f"{problem}.{more}", True
                )
        if self.record:
            decode, prefill = self._own_rows(DECODE), {r["contender"]: r for r in self._own_rows(PREFILL)}
            for row in decode[: 1 if self._is_sweep else None]:
                yield Paragraph(" ".join(self._sentences(row, prefill.get(row["contender"]))), lead=True)
            if self._is_sweep and len(decode) > 1:
                yield from self._ties([row["contender"] for row in decode])
            yield from self._cautions()

    def _passes(self, row: Row, unit: str) -> str:
        check = self._by_label[row["contender"]].check
        bits: str = "" if pd.isna(row["exact_rows"]) else f", and has ggml's bits on {_exact(row)} {unit}"
        name = named_with_code(check.kernel, row["contender"])
        return f"{name} passes {counted(check.cases, 'case')}{bits}."

    def _ties(self, fastest_first: list[str]) -> Iterator[Paragraph]:
        _, seconds = next(self._seconds())
        if not (rated := [label for label in fastest_first if label in seconds]):
            return
        best, *others = rated
        level = [label for label in others if not paired_ratio(seconds[label], seconds[best]).low > 1]
        yield Paragraph(
            f"It is the fastest of {len(rated)}, and "
            + (f"cannot be told from {'; '.join(level)}. " if level else "clear of the others. ")
            + "The best of many is partly the luckiest: race it again before quoting its speed."
        )


def with_rival_cells(rows: pd.DataFrame) -> pd.DataFrame:
    """Fastest first, and with the text of `RIVAL_COLUMNS`."""
    rows = rows.sort_values("ms")
    texts = [
        {"ggml": ratio_cell(row), "shipped": ratio_cell(row, "lead"), "exact": _exact(row)}
        for row in rows.to_dict("records")
    ]
    return rows.assign(**pd.DataFrame(texts, rows.index))


def best_shipped(rows: pd.DataFrame) -> str:
    return f" The best shipped kernel is {rival[0]}." if len(rival := rows["rival"].dropna().values) else ""


def rivals(row: Row) -> str:
    comparisons: list[str] = [against(row, GGML)] if pd.notna(row["speedup"]) else []
    comparisons += [against(row, f"bankml's {row['rival']}", "lead")] if pd.notna(row["lead"]) else []
    return f": {', and '.join(comparisons)}" if comparisons else ""


def _exact(row: Row) -> str | None:
    return None if pd.isna(row["exact_rows"]) else f"{row['exact_rows']:,.0f} of {row['compared_rows']:,.0f}"
